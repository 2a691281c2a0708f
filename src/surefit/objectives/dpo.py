"""Learns from preferences directly: by DPO or IPO, by the reference-free ORPO or SimPO, or by KTO on unpaired rows."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from surefit.config import DPOConfig
from surefit.core.diagnoses import Diagnosis
from surefit.data.examples import Example, Pair, Scored
from surefit.data.packing import sequences_of
from surefit.distributed.engine import Engine
from surefit.kernels.segments import segment_sums
from surefit.kernels.transfer import to_device
from surefit.models.language_model import LanguageModel
from surefit.models.model import Model
from surefit.objectives.base import Metrics, Objective, RowScore
from surefit.objectives.custom_loss import CustomLoss
from surefit.objectives.reward_model import wins
from surefit.resolved_config import ResolvedConfig

SLIGHT_LEAD = 0.1  # in nats over a whole answer; a lead that is a mean over tokens gets a hundredth of it


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float, smoothing: float = 0.0) -> Tensor:
    """Rafailov et al., 2023. It takes each answer's log-ratio of policy to reference, summed over its tokens."""
    return _logistic(beta * (chosen - rejected), smoothing)


def ipo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Azar et al., 2023. It takes each answer's log-ratio, averaged over its tokens."""
    return (chosen - rejected - 1 / (2 * beta)).square()


def simpo_loss(chosen: Tensor, rejected: Tensor, beta: float, margin: float, smoothing: float = 0.0) -> Tensor:
    """Meng et al., 2024. It takes each answer's log-probability, averaged over its tokens."""
    return _logistic(beta * (chosen - rejected) - margin, smoothing)


def odds_ratio_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """ORPO (Hong et al., 2024) adds this to the SFT loss. It takes each answer's mean log-probability."""

    def log_odds(log_prob: Tensor) -> Tensor:
        return log_prob - (-log_prob.clamp_max(-1e-7).expm1()).log()

    return -beta * logsigmoid(log_odds(chosen) - log_odds(rejected))


def kto_loss(
    log_ratios: Tensor, desirable: Tensor, baseline: float, beta: float, weights: tuple[float, float]
) -> Tensor:
    """Ethayarajh et al., 2024. `weights` are those of desirable and of undesirable rows."""
    gain = beta * (log_ratios - baseline)
    return torch.where(desirable, weights[0] * torch.sigmoid(-gain), weights[1] * torch.sigmoid(gain))


def _logistic(logit: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(logit) - smoothing * logsigmoid(-logit)


class DPO(Objective):
    Settings = DPOConfig
    settings: DPOConfig
    policy: LanguageModel
    custom_loss_arguments = ("chosen", "rejected", "reference_chosen", "reference_rejected", "beta")

    def __init__(self, config: ResolvedConfig, policy: Model, engine: Engine) -> None:
        super().__init__(config, policy, engine)
        self._is_kto = self.settings.loss == "kto"
        self._sft_weight = 1.0 if self.settings.loss == "orpo" else self.settings.sft_weight
        self._custom_loss = CustomLoss.of(self.settings, self.custom_loss_arguments)
        if self._custom_loss and "beta" not in self._custom_loss.takes and self.settings.beta != DPOConfig().beta:
            message = f"objective.beta has no effect, since {self.settings.loss} does not take `beta`"
            raise Diagnosis("bad-config", message, help="remove objective.beta")

    def count(self, examples: Sequence[Example]) -> int:
        return len(sequences_of(examples) if self._is_kto else examples)

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        self.signal.record(examples, scores_are_binary=True)
        baseline, count = self._kto_baseline(examples) if self._is_kto else 0.0, self.count(examples)
        self._score_by_reference(examples)
        sums = partial(self._sums, baseline=baseline, sft_scale=count / self._chosen_tokens(examples))
        update = self.learner.update(examples, sums, count, lr)
        ranking = {name: update.sums[name] / len(examples) for name in ("accuracy", "margin")}
        return self._metrics(examples, update, count) | ranking | ({"kl": baseline} if self._is_kto else {})

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        total: Counter[str] = Counter()
        for examples in batches:
            self._score_by_reference(examples)
            total.update(self.learner.measure(examples, self._sums))
            total.update(count=self.count(examples), chosen_tokens=self._chosen_tokens(examples), rows=len(examples))
        loss = total["loss"] / total["count"] + self._sft_weight * total["sft"] / total["chosen_tokens"]
        return {"eval_loss": loss} | {f"eval_{name}": total[name] / total["rows"] for name in ("accuracy", "margin")}

    @property
    def row_metric(self) -> str:
        return "ranking accuracy"

    def score_rows(self, examples: Sequence[Example]) -> list[RowScore]:
        """The smallest update already tips every pair one way or the other, so a slight lead counts as a tie."""
        self._score_by_reference(examples)
        leads = self.learner.map(examples, lambda batch: list(self._per_row(batch)[1]))
        slight = SLIGHT_LEAD if self.settings.loss in ("sigmoid", "kto") or self._custom_loss else SLIGHT_LEAD / 100
        return [RowScore(50 if abs(lead) < slight else 100 * (lead > 0)) for lead in leads]

    def check_start(self, examples: Sequence[Example], loss: float) -> str:
        if not self.reference:
            return super().check_start(examples, loss)
        self.reference.require_equal_to_policy(sequences_of(examples), "the first DPO loss would not be ln 2")
        is_ln_2 = self.settings.loss == "sigmoid" and not self._sft_weight and abs(loss - math.log(2)) < 1e-3
        return f"the policy equals its reference, and the loss starts at {loss:.4f}" + ", which is ln 2" * is_ln_2

    def _chosen_tokens(self, examples: Sequence[Example]) -> int:
        return sum(self.policy.inputs.supervised([example.sequences[0] for example in examples]))

    def _sums(self, batch: list[Example], baseline: float = 0.0, sft_scale: float = 0.0) -> dict[str, Tensor]:
        """The SFT term is a mean over tokens, so `sft_scale` undoes the division by rows that the whole loss gets."""
        each, lead, log_probs = self._per_row(batch, baseline)
        sft, lead = -log_probs[::2].sum(), lead.detach() * self.settings.beta
        loss = each.sum() + self._sft_weight * sft_scale * sft
        return {"loss": loss, "sft": sft, "accuracy": wins(lead).sum(), "margin": lead.sum()}

    def _per_row(self, batch: list[Example], baseline: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """Return the losses, by how much each row's preferred answer leads, and each answer's log-probability."""
        sequences = sequences_of(batch)
        counts, per_token = self.policy.inputs.supervised(sequences), self.policy.score(sequences).log_probs
        log_probs = segment_sums(per_token, counts)
        known = [float(self._reference_by_key[each.key].sum()) if self.reference else 0.0 for each in sequences]
        reference, lengths = to_device(torch.tensor([known, counts]), log_probs.device)
        if self._custom_loss:
            each, lead = self._custom(self._custom_loss, per_token.split(counts), batch, log_probs - reference)
        elif self._is_kto:
            each, lead = self._unpaired(log_probs - reference, batch, baseline)
        else:
            each, lead = self._paired(log_probs - reference, lengths)
        return each, lead, log_probs

    def _paired(self, log_ratios: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pair's loss, and by how much its chosen answer leads."""
        settings = self.settings
        chosen, rejected = (log_ratios if settings.loss == "sigmoid" else log_ratios / lengths).view(-1, 2).T
        match settings.loss:
            case "sigmoid":
                each = dpo_loss(chosen, rejected, settings.beta, settings.label_smoothing)
            case "ipo":
                each = ipo_loss(chosen, rejected, settings.beta)
            case "simpo":
                each = simpo_loss(chosen, rejected, settings.beta, settings.margin, settings.label_smoothing)
            case _:
                each = odds_ratio_loss(chosen, rejected, settings.beta)
        return each, chosen - rejected

    def _custom(
        self, loss: CustomLoss, log_probs: Sequence[Tensor], batch: list[Example], log_ratios: Tensor
    ) -> tuple[Tensor, Tensor]:
        reference = self.reference_log_probs(batch)
        each = loss(
            chosen=log_probs[::2],
            rejected=log_probs[1::2],
            reference_chosen=reference[::2],
            reference_rejected=reference[1::2],
            beta=[self.settings.beta] * len(batch),
        )
        return each, log_ratios[::2] - log_ratios[1::2]

    def _unpaired(self, log_ratios: Tensor, batch: list[Example], baseline: float) -> tuple[Tensor, Tensor]:
        """A pair counts as two rows. A row on its own leads by how far it lies on the right side of the baseline."""
        verdicts = [[bool(each.score)] if isinstance(each, Scored) else [True, False] for each in batch]
        desirable = to_device(torch.tensor([verdict for own in verdicts for verdict in own]), log_ratios.device)
        weights = self.settings.desirable_weight, self.settings.undesirable_weight
        lead = segment_sums(torch.where(desirable, 1, -1) * (log_ratios - baseline), list(map(len, verdicts)))
        return kto_loss(log_ratios, desirable, baseline, self.settings.beta, weights), lead

    def _kto_baseline(self, examples: Sequence[Example]) -> float:
        """Estimate the KL as KTO does: the mean log-ratio of each answer under the prompt of the next row."""
        assert self.reference
        if len(examples) < 2:
            return 0.0
        rows = [each.sequences[0] for each in examples] + [each.rejected for each in examples if isinstance(each, Pair)]
        mismatched = []
        for row, other in zip(rows, [rows[-1], *rows], strict=False):
            taken = (len(row.input_ids) - len(row.answer)) * row.layout.answer_continues_prompt
            mismatched.append(row.with_answer(other.answer[: int(self.config.data.max_length) - taken]))
        pairs = zip(self.reference.policy_log_probs(mismatched), self.reference.log_probs(mismatched), strict=True)
        return max(0.0, float(np.mean([float(policy.sum() - reference.sum()) for policy, reference in pairs])))
