"""The reference model is the policy as it was before training. DPO compares with it, and RL stays near it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from surefit.checkpoint.state import State, StoredTensor, TensorShard
from surefit.core.diagnoses import Diagnosis
from surefit.core.reporter import Reporter
from surefit.data.examples import Example
from surefit.distributed.companions import Companion, FrozenSnapshot
from surefit.distributed.engines.base import Learner
from surefit.kernels.distribution import Distribution
from surefit.models.fastpath.proofs import HALF_TOLERANCE, loss_error, tolerance
from surefit.models.language_model import LanguageModel

STEPS_BETWEEN_PROBES = 20
MOST_CACHED_TOKENS = 1 << 24


class Reference:
    """It must be made before any checkpoint is loaded. All log-probabilities that it returns are on the host."""

    def __init__(self, policy: Learner, probes: list[Example], reporter: Reporter) -> None:
        self._policy = policy
        self._frozen: Companion = FrozenSnapshot(policy)
        self._probes = probes
        self._reporter = reporter
        self._cache: OrderedDict[tuple[int, ...], dict[int, Tensor]] = OrderedDict()
        self.cached_tokens = 0
        self._at_start = torch.cat(self.log_probs(probes))

    def log_probs(self, sequences: Sequence[Example], distribution: Distribution | None = None) -> list[Tensor]:
        return list(map(torch.tensor, self._frozen.map(sequences, self._scorer(distribution)))) if sequences else []

    def policy_log_probs(self, sequences: Sequence[Example], training_mode: bool = False) -> list[Tensor]:
        return list(map(torch.tensor, self._policy.map(sequences, self._scorer(None), training_mode=training_mode)))

    def cached_log_probs(self, sequences: Sequence[Example]) -> dict[int, Tensor]:
        """Return each sequence's by its key, and keep those of the latest batches, such as the held-out ones.

        A value's last digits depend on the batch that it was computed in, so it is used again only for the same batch.
        The cache then never changes a result, and a checkpoint does without it.
        """
        distinct = {sequence.key: sequence for sequence in sequences}
        if (keys := tuple(distinct)) not in self._cache:
            self._cache[keys] = dict(zip(keys, self.log_probs(list(distinct.values())), strict=True))
            self.cached_tokens += sum(map(len, self._cache[keys].values()))
        self._cache.move_to_end(keys)
        batch = self._cache[keys]
        while self.cached_tokens > MOST_CACHED_TOKENS:
            self.cached_tokens -= sum(map(len, self._cache.popitem(last=False)[1].values()))
        return batch

    def require_equal_to_policy(self, sequences: Sequence[Example], consequence: str) -> None:
        """Before any update the policy, run as a step would run it, must give what the reference gives."""
        policy = torch.cat(self.policy_log_probs(sequences, training_mode=True))
        gap = float((policy - torch.cat(self.log_probs(sequences))).abs().mean())
        if gap > tolerance(self._policy.model):
            message = "before any update, the policy already differs from its reference"
            saw = f"in training mode its log-probabilities are off by {gap:.2g} a token, so {consequence}"
            hint = "the model has a random setting that surefit does not know by name; turn it off in model.config"
            self._reporter.fail(Diagnosis("wrong-start", message, saw=saw, help=hint))

    def faults(self, step: int, is_last: bool) -> list[Diagnosis]:
        if step % STEPS_BETWEEN_PROBES != 1 and not is_last:
            return []
        hint = "something besides the optimizer changes the model; please report this with the config"
        now = torch.cat(self.log_probs(self._probes))
        return self._changes(now, tolerance(self._policy.model), f"by step {step}", hint)

    def state(self) -> State[TensorShard]:
        return State(values={"marks": self._at_start.tolist(), "precision": self._policy.model.hardware.precision})

    def load_state(self, state: State[StoredTensor]) -> None:
        model = self._policy.model
        allowed = tolerance(model) if state.values["precision"] == model.hardware.precision else HALF_TOLERANCE
        hint = "restore the model or the adapter that the run began from, or set output to a new folder"
        self._reporter.fail(*self._changes(torch.tensor(state.values["marks"]), allowed, "since the checkpoint", hint))

    def _changes(self, log_probs: Tensor, allowed: float, when: str, hint: str) -> list[Diagnosis]:
        if (error := loss_error(log_probs, self._at_start)) <= allowed:
            return []
        saw = f"its log-probabilities of fixed tokens differ by {error:.1e}, where rounding explains {allowed:.0e}"
        return [Diagnosis("reference-changed", f"the reference has changed {when}", saw=saw, help=hint)]

    def _scorer(self, distribution: Distribution | None) -> Callable[[list[Example]], list[Tensor]]:
        model = self._frozen.model
        assert isinstance(model, LanguageModel)
        return lambda batch: list(model.score(batch, distribution).log_probs.split(model.inputs.supervised(batch)))
