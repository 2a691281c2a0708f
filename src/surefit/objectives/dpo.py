"""Learns from preferences directly: DPO and IPO, the reference-free ORPO and SimPO, and KTO on unpaired rows."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from surefit.checkpoint.state import Piece, State, Stored
from surefit.config import DPOConfig
from surefit.core.diagnoses import Diagnosis
from surefit.data.examples import Example, Pair, Scored
from surefit.data.microbatches import sequences_of
from surefit.distributed.engine import Work
from surefit.kernels.segments import segment_sums
from surefit.kernels.transfer import to_device
from surefit.models.language_model import LanguageModel
from surefit.objectives import losses
from surefit.objectives.base import Metrics, Objective, Setting
from surefit.objectives.reference import Reference, ReferenceCache


class DPO(Objective):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        policy, config = setting.policy, setting.config.objective
        assert isinstance(policy, LanguageModel) and isinstance(config, DPOConfig)
        self._config = config
        self._sft_weight = 1.0 if config.loss == "orpo" else config.sft_weight
        self._learner = setting.engine.attach(policy, policy.trainable, setting.config.optimizer)
        self._reference = Reference(setting, policy, self._learner) if config.uses_reference else None
        self._cache = ReferenceCache(self._reference) if self._reference else None

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        self.signal.note(examples, scores_are_verdicts=True)
        baseline = self._baseline(examples) if self._config.loss == "kto" else 0.0
        rows, chosen_tokens = self._counts(examples)
        update = self._learner.update(self._work(examples, baseline, rows / chosen_tokens), rows, lr)
        ranking = {name: update.sums[name] / len(examples) for name in ("accuracy", "margin")}
        return (
            self._counted(examples, update, rows) | ranking | ({"kl": baseline} if self._config.loss == "kto" else {})
        )

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        total: Counter[str] = Counter()
        for examples in batches:
            total.update(self._learner.measure(self._work(examples, baseline=0.0, sft_scale=0.0)))
            total.update(
                dict(zip(("rows", "chosen_tokens"), self._counts(examples), strict=True), examples=len(examples))
            )
        loss = total["loss"] / total["rows"] + self._sft_weight * total["sft"] / total["chosen_tokens"]
        return {"eval_loss": loss} | {
            f"eval_{name}": total[name] / total["examples"] for name in ("accuracy", "margin")
        }

    def check_start(self, examples: Sequence[Example], probed: float) -> str:
        if not self._reference:
            return super().check_start(examples, probed)
        self._reference.require_same_start(sequences_of(examples), "the first DPO loss would not be ln 2")
        is_ln_2 = self._config.loss == "sigmoid" and not self._sft_weight and abs(probed - math.log(2)) < 1e-3
        return f"the policy equals its reference, and the loss starts at {probed:.4f}" + ", which is ln 2" * is_ln_2

    def faults(self, step: int, is_last: bool) -> list[Diagnosis]:
        return super().faults(step, is_last) + (self._reference.faults(step, is_last) if self._reference else [])

    def state(self) -> State[Piece]:
        state = super().state().add("policy", self._learner.state())
        return state.add("reference", self._reference.state()) if self._reference else state

    def load_state(self, state: State[Stored]) -> None:
        super().load_state(state)
        self._learner.load_state(state.part("policy"))
        if self._reference:
            self._reference.load_state(state.part("reference"))

    def _counts(self, examples: Sequence[Example]) -> tuple[int, int]:
        """What the preference loss and the SFT loss are each divided by."""
        rows = len(sequences_of(examples)) if self._config.loss == "kto" else len(examples)
        return rows, sum(example.sequences[0].supervised(self._budget.virtual_tokens) for example in examples)

    def _work(self, examples: Sequence[Example], baseline: float, sft_scale: float) -> Work[Example]:
        by_key = self._cache.log_probs(sequences_of(examples)) if self._cache else {}

        def sums(model: LanguageModel, batch: list[Example]) -> dict[str, Tensor]:
            sequences = sequences_of(batch)
            counts = [sequence.supervised(model.virtual_tokens) for sequence in sequences]
            log_probs = segment_sums(model.score(sequences).log_probs, counts)
            known = [by_key[each.key] if self._reference else 0.0 for each in sequences]
            reference, lengths = to_device(torch.tensor([known, counts]), log_probs.device)
            if self._config.loss == "kto":
                each, lead = self._unpaired(log_probs - reference, batch, baseline)
            else:
                each, lead = self._paired(log_probs - reference, lengths)
            sft, lead = -log_probs[::2].sum(), lead.detach() * self._config.beta
            loss = each.sum() + self._sft_weight * sft_scale * sft
            return {"loss": loss, "sft": sft, "accuracy": losses.wins(lead).sum(), "margin": lead.sum()}

        return Work(examples, self._budget.cut, sums)

    def _paired(self, log_ratios: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and by how much its chosen answer leads."""
        config = self._config
        chosen, rejected = (log_ratios if config.loss == "sigmoid" else log_ratios / lengths).view(-1, 2).T
        match config.loss:
            case "sigmoid":
                each = losses.dpo(chosen, rejected, config.beta, config.label_smoothing)
            case "ipo":
                each = losses.ipo(chosen, rejected, config.beta)
            case "simpo":
                each = losses.simpo(chosen, rejected, config.beta, config.margin, config.label_smoothing)
            case _:
                each = losses.odds_ratio(chosen, rejected, config.beta)
        return each, chosen - rejected

    def _unpaired(self, log_ratios: Tensor, batch: list[Example], baseline: float) -> tuple[Tensor, Tensor]:
        """A pair is two rows. A row on its own leads by how far it lies on the right side of the baseline."""
        config = self._config
        verdicts = [[bool(each.score)] if isinstance(each, Scored) else [True, False] for each in batch]
        desirable = to_device(torch.tensor([verdict for own in verdicts for verdict in own]), log_ratios.device)
        weights = config.desirable_weight, config.undesirable_weight
        gains = torch.where(desirable, 1, -1) * (log_ratios - baseline)
        lead = segment_sums(gains, list(map(len, verdicts)))
        return losses.kto(log_ratios, desirable, baseline, config.beta, weights), lead

    def _baseline(self, examples: Sequence[Example]) -> float:
        """KTO's estimate of the KL: the mean log-ratio of each answer under the prompt of the row after its own."""
        limit = self._setting.config.data.max_length
        assert self._reference and isinstance(limit, int)
        rows = [example.sequences[0] for example in examples] + [
            each.rejected for each in examples if isinstance(each, Pair)
        ]
        if len(examples) < 2:
            return 0.0
        mismatched = []
        for row, other in zip(rows, [rows[-1], *rows], strict=False):
            room = limit - (0 if row.encoder_decoder else len(row.input_ids) - len(row.answer))
            mismatched.append(row.answered(other.answer[:room]))
        policy, reference = self._reference.policys_log_probs(mismatched), self._reference.log_probs(mismatched)
        ratios = [float(own.sum() - frozen.sum()) for own, frozen in zip(policy, reference, strict=True)]
        return max(0.0, float(np.mean(ratios)))
