"""The frozen starting policy. It is a copy of the trained weights alone, which takes their place for a pass."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from surefit.checkpoint.state import Piece, State, Stored
from surefit.core.diagnoses import Diagnosis
from surefit.data.examples import Example
from surefit.distributed.engine import Learner
from surefit.kernels.distribution import Distribution
from surefit.models.fastpath.proofs import HALF_TOLERANCE, loss_error, tolerance
from surefit.models.language_model import LanguageModel
from surefit.objectives.base import Setting

STEPS_BETWEEN_PROBES = 20
MOST_CACHED_ANSWERS = 1 << 16


def by_sequence(tokens: Tensor, sequences: Sequence[Example], virtual_tokens: int) -> tuple[Tensor, ...]:
    """Splits a value for each supervised token."""
    return tokens.split([sequence.supervised(virtual_tokens) for sequence in sequences])


class Reference:
    """Made before any checkpoint is loaded."""

    def __init__(self, setting: Setting, policy: LanguageModel, learner: Learner) -> None:
        self._setting = setting
        self._policy = policy
        self._learner = learner
        self._weights = learner.snapshot()
        self._marks = torch.cat(self.log_probs(setting.probes))

    def log_probs(self, sequences: Sequence[Example], distribution: Distribution | None = None) -> list[Tensor]:
        if not sequences:
            return []
        with self._learner.restored(self._weights):
            return self.policys_log_probs(sequences, distribution)

    def policys_log_probs(
        self, sequences: Sequence[Example], distribution: Distribution | None = None, as_in_training: bool = False
    ) -> list[Tensor]:
        """Of each supervised token, on the host."""
        found = self._learner.map(sequences, self._setting.budget.cut, self._scorer(distribution), as_in_training)
        return list(map(torch.tensor, found))

    def require_same_start(self, sequences: Sequence[Example], consequence: str) -> None:
        """The policy, as a step would run it, must be the reference."""
        policy = torch.cat(self.policys_log_probs(sequences, as_in_training=True))
        gap = float((policy - torch.cat(self.log_probs(sequences))).abs().mean())
        if gap > tolerance(self._policy):
            saw = f"in training mode its log-probabilities are off by {gap:.2g} a token, so {consequence}"
            hint = (
                "something in the model is random, under a name that surefit does not know; turn it off in model.config"
            )
            message = "before any update, the policy is not its own reference"
            self._setting.reporter.fail(Diagnosis("wrong-start", message, saw=saw, help=hint))

    def faults(self, step: int, is_last: bool) -> list[Diagnosis]:
        if step % STEPS_BETWEEN_PROBES != 1 and not is_last:
            return []
        now = torch.cat(self.log_probs(self._setting.probes))
        hint = "something besides the optimizer changes the model; please report this with the config"
        return self._compared(now, tolerance(self._policy), f"by step {step}", hint)

    def state(self) -> State[Piece]:
        return State(values={"marks": self._marks.tolist(), "precision": self._policy.hardware.precision})

    def load_state(self, state: State[Stored]) -> None:
        alike = state.values["precision"] == self._policy.hardware.precision
        allowed = tolerance(self._policy) if alike else HALF_TOLERANCE
        hint = "restore the model or the adapter that the run began from, or set output to a new folder"
        marks = torch.tensor(state.values["marks"])
        self._setting.reporter.fail(*self._compared(marks, allowed, "since the checkpoint", hint))

    def _compared(self, marks: Tensor, allowed: float, when: str, hint: str) -> list[Diagnosis]:
        if (error := loss_error(marks, self._marks)) <= allowed:
            return []
        saw = f"its log-probabilities of fixed tokens differ by {error:.1e}, where rounding explains {allowed:.0e}"
        return [Diagnosis("reference-changed", f"the reference has changed {when}", saw=saw, help=hint)]

    def _scorer(self, distribution: Distribution | None) -> Callable[[list[Example]], list[Any]]:
        def score(batch: list[Example]) -> list[Tensor]:
            log_probs = self._policy.score(batch, distribution).log_probs
            return list(by_sequence(log_probs, batch, self._policy.virtual_tokens))

        return score


class ReferenceCache:
    """Keeps the reference's log-probabilities of the latest batches, such as the held-out ones.

    A value's last digits depend on the batch that it was computed in, so it is used again only for that same batch.
    The cache then never changes a result, and a checkpoint does without it.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._batches: OrderedDict[tuple[int, ...], dict[int, float]] = OrderedDict()
        self.answers = 0

    def log_probs(self, sequences: Sequence[Example]) -> dict[int, float]:
        """Return each answer's log-probability, by its key."""
        distinct = {sequence.key: sequence for sequence in sequences}
        if (keys := tuple(distinct)) not in self._batches:
            found = self._reference.log_probs(list(distinct.values()))
            self._batches[keys] = {key: float(tokens.sum()) for key, tokens in zip(keys, found, strict=True)}
            self.answers += len(keys)
        self._batches.move_to_end(keys)
        batch = self._batches[keys]
        while self.answers > MOST_CACHED_ANSWERS:
            self.answers -= len(self._batches.popitem(last=False)[0])
        return batch
