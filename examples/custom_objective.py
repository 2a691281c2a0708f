"""An objective for `objective.type`: SLiC-HF (Zhao et al., 2023), a hinge loss on preference pairs."""

import torch

import surefit


class SLiC(surefit.Objective):
    class Settings(surefit.Objective.Settings):
        formats = ("preference",)  # the rows that it reads
        margin: float = 1.0  # each annotated name is a key under `objective`
        sft_weight: float = 0.1

    def loss(self, batch: list) -> dict[str, torch.Tensor]:
        """Return sums over the micro-batch. surefit divides them by the number of pairs in the whole step."""
        log_probs = torch.stack([tokens.sum() for tokens in self.log_probs(batch)])
        chosen, rejected = log_probs[0::2], log_probs[1::2]
        hinge = (self.settings.margin - chosen + rejected).relu()
        return {"loss": (hinge - self.settings.sft_weight * chosen).sum(), "accuracy": (chosen > rejected).sum()}
