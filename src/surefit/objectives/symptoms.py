"""What shows that reinforcement is going wrong while its loss looks healthy."""

import math
from collections import deque
from statistics import fmean, stdev

import torch

from surefit.config import Reinforcement
from surefit.diagnoses import Diagnosis
from surefit.events.gate import Gate
from surefit.models.loading import quantized_layers
from surefit.models.model import Model
from surefit.models.proofs import HALF_TOLERANCE, tolerance
from surefit.objectives.rollouts import Rollout

ALIKE_STEPS = 3
FLAT_STEPS, FLAT_GROUPS, MOST_FLAT_STEPS = 8, 32, 20
KL_STEPS, KL_DEVIATIONS, KL_ROUNDING = 5, 5, 0.02
FAR_KL = 3.0  # for each token


def is_flat(group: list[Rollout]) -> bool:
    return len({rollout.reward for rollout in group}) == 1


def sampling_faults(rollouts: list[Rollout], policy: Model, temperature: float) -> list[Diagnosis]:
    """A cache rounds otherwise than a whole pass does, and a low temperature magnifies that."""
    gaps = torch.cat([rollout.sampled - rollout.log_probs for rollout in rollouts]).abs()
    allowed = 3 * (HALF_TOLERANCE if quantized_layers(policy) else tolerance(policy)) / min(1.0, temperature)
    if not (gap := float(gaps.mean())) > allowed:
        return []
    worst = max(rollouts, key=lambda rollout: float((rollout.sampled - rollout.log_probs).abs().max()))
    saw = f"log-probabilities differ by {gap:.2g} a token, where rounding explains {allowed:.2g}"
    hint = "try train.precision=fp32; if they still differ, this model's cache or its handling of padding is at fault"
    message = "answers are not sampled from the distribution that scores them"
    return [Diagnosis("sampling-differs", message, at=str(worst.place), saw=saw, help=hint)]


class Symptoms:
    """Of the steps since this process began."""

    def __init__(self, config: Reinforcement, gate: Gate) -> None:
        self._config = config
        self._gate = gate
        self._steps = 0
        self._first_reward = math.nan
        self._flat_steps = self._flat_groups = self._alike_steps = 0  # in a row
        self._latest: list[list[Rollout]] = []
        self._kls: deque[list[float]] = deque(maxlen=KL_STEPS)  # each answer's, for a token
        self._warned: set[str] = set()

    def after(self, step: int, groups: list[list[Rollout]]) -> list[Diagnosis]:
        rollouts = [rollout for group in groups for rollout in group]
        self._steps, self._latest = self._steps + 1, groups
        if self._steps == 1:
            self._first_reward = _mean_reward(groups)
        if len(rollouts) > 1 and all(map(is_flat, groups)):
            alike = all(len({rollout.text for rollout in group}) == 1 for group in groups)
            self._flat_steps, self._flat_groups = self._flat_steps + 1, self._flat_groups + len(groups)
            self._alike_steps = self._alike_steps + 1 if alike else 0
        else:
            self._flat_steps = self._flat_groups = self._alike_steps = 0
        self._kls.append([float((rollout.log_probs - rollout.reference).mean()) for rollout in rollouts])
        return self._flatness(step) + self._divergence(step)

    def at_end(self, step: int) -> list[Diagnosis]:
        return [self._flat(step)] if self._flat_steps == step else []

    def _flatness(self, step: int) -> list[Diagnosis]:
        never_differed = self._flat_steps == self._steps
        early = self._alike_steps >= ALIKE_STEPS or (
            self._flat_steps >= FLAT_STEPS and self._flat_groups >= FLAT_GROUPS
        )
        if not (early and never_differed) and self._flat_steps < MOST_FLAT_STEPS:
            return []
        if self._steps < step or (not never_differed and _mean_reward(self._latest) > self._first_reward):
            self._warn_once(
                "solved", f"for {self._flat_steps} steps no answer has beaten another: nothing more is learned"
            )
            return []
        return [self._flat(step)]

    def _flat(self, step: int) -> Diagnosis:
        example = self._latest[0][0]
        text = repr(example.text[:120])
        if self._alike_steps == self._flat_steps:
            saw = f"the answers themselves are identical, such as {text}"
            hint = f"raise objective.temperature from {self._config.temperature:g}"
        else:
            saw = f"the answers differ, and only their rewards are identical: {example.reward:g} for {text}"
            hint = "look at samples.jsonl; a task that is too hard needs SFT first, or a reward for partial work"
        message = f"by step {step}, no answer has earned more than another for {self._flat_steps} steps"
        return Diagnosis("flat-rewards", message, at=str(example.place), saw=saw, help=hint)

    def _divergence(self, step: int) -> list[Diagnosis]:
        if (latest := fmean(self._kls[-1])) > FAR_KL and self._config.temperature >= 0.5:
            text = f"by step {step} the policy is far from its reference, at a KL of {latest:.1f} a token"
            self._warn_once("far", f"{text}; read samples.jsonl, and raise objective.kl_weight or lower optimizer.lr")
        recent = [kl for each in self._kls for kl in each]
        if len(self._kls) < KL_STEPS or max(map(fmean, self._kls)) >= 0:
            return []
        if (mean := fmean(recent)) > -KL_ROUNDING - KL_DEVIATIONS * stdev(recent) / math.sqrt(len(recent)):
            return []
        saw = f"{mean:.3f} a token over {len(recent)} answers; a true KL cannot be, so the sampler favours some tokens"
        hint = "sample from the current weights, with objective.temperature and min_new_tokens alone: no top_k or top_p"
        return [
            Diagnosis(
                "negative-kl", f"the KL has been negative for {KL_STEPS} steps, by step {step}", saw=saw, help=hint
            )
        ]

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            self._gate.warn(text)


def _mean_reward(groups: list[list[Rollout]]) -> float:
    return fmean(rollout.reward or 0.0 for group in groups for rollout in group)
