"""Defines `Objective`, which is all that the loop and the checks know of what a run learns."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from surefit.checkpoint.state import State, StoredTensor, TensorShard
from surefit.config import Config, ObjectiveConfig
from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.events import Event
from surefit.core.user_code import digest_of_code
from surefit.data.examples import Example
from surefit.data.microbatches import sequences_of
from surefit.distributed.engine import Engine
from surefit.distributed.engines.learner import Learner, LossFunction, Update
from surefit.kernels.transfer import to_device
from surefit.models.language_model import LanguageModel
from surefit.models.model import Model
from surefit.models.saved_model import ModelSource
from surefit.objectives.custom_loss import CustomLoss
from surefit.objectives.data_signal import DataSignal
from surefit.objectives.reference import Reference
from surefit.resolved_config import ResolvedConfig

LEARNED_BY_HEART = 0.01  # a loss this near to 0 leaves nothing to learn

Metrics = dict[str, float]


class Objective:
    """A subclass needs only `loss`, and `count` if it is not averaged over examples. docs/extending.md shows how.

    Every rank holds the same objective and gives it the same examples. The learner cuts them into micro-batches.
    """

    Settings: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig  # its keys, and what a run must prepare for it
    loss_falls: ClassVar = True  # so that a loss far above its start means that the run has diverged
    changes_model_at_once: ClassVar = False  # at alignment's low rates, rounding may hide the first steps
    always_has_gradient: ClassVar = True
    custom_loss_arguments: ClassVar[tuple[str, ...]] = ()  # what a function in `objective.loss` may take

    def __init__(self, config: ResolvedConfig, policy: Model, engine: Engine) -> None:
        self.config = config
        self.settings: Any = config.objective
        self.policy = policy  # the model that is exported
        self.engine = engine
        self.signal = DataSignal()
        self._code_digests = {spec: digest_of_code(spec) for spec in self.settings.custom_code.values()}
        self._reference_by_key: dict[int, Tensor] = {}
        if getattr(policy.architecture.text, "output_router_logits", False) and not self.settings.is_cross_entropy:
            text = "the router's balancing loss, which the model's config asks for, is left out"
            engine.reporter.warn(f"{text} under {self.settings.name}")
        self.learner = self.attach()
        self.reference = (
            Reference(self.learner, config.probes, engine.reporter) if self.settings.uses_reference else None
        )

    @classmethod
    def check_before_loading(cls, config: Config, companions: dict[str, ModelSource]) -> None:
        """Refuse what can be found wrong with no weights in memory. A later stage is checked so before the first."""
        CustomLoss.of(config.objective, cls.custom_loss_arguments)

    def attach(self) -> Learner:
        return self.engine.attach(self.policy, self.config.optimizer)

    # What a subclass defines.

    def loss(self, batch: list[Example]) -> Tensor | dict[str, Tensor]:
        """Return the loss summed over a micro-batch; or a dict of it, as "loss", and of further sums to log."""
        raise NotImplementedError

    def count(self, examples: Sequence[Example]) -> int:
        """Return what the sums over these examples are divided by."""
        return len(examples)

    def state_dict(self) -> dict[str, Any]:
        """Return any JSON values of its own that a resumed run needs."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""

    # What `loss` may call. Each gives one value for an example, and two for a pair: the chosen answer's comes first.

    def log_probs(self, batch: list[Example]) -> list[Tensor]:
        """Return the policy's log-probabilities of the supervised tokens, with their gradient."""
        sequences = sequences_of(batch)
        if not isinstance(self.policy, LanguageModel):
            raise Diagnosis("bad-objective", "a model with a score head has no log-probabilities", help="use `scores`")
        return list(self.policy.score(sequences).log_probs.split(self.policy.inputs.supervised(sequences)))

    def reference_log_probs(self, batch: list[Example]) -> list[Tensor]:
        """Return the same under the model as it was before training."""
        if not self.reference:
            hint = "set uses_reference = True in its Settings"
            raise Diagnosis("bad-objective", f"{self.settings.type} has not asked for a reference model", help=hint)
        found = [self._reference_by_key[sequence.key] for sequence in sequences_of(batch)]
        return list(to_device(torch.cat(found), self.policy.hardware.device).split(list(map(len, found))))

    def scores(self, batch: list[Example]) -> Tensor:
        """Return the output of the score head, with its gradient."""
        if isinstance(self.policy, LanguageModel):
            hint = "set trains_score_head = True in its Settings"
            raise Diagnosis("bad-objective", f"{self.settings.type} has not asked for a score head", help=hint)
        return self.policy(sequences_of(batch))[:, 0]

    # What the loop calls.

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        """Update the policy. Return `loss`, `grad_norm`, `tokens`, `supervised_tokens` and any further metrics."""
        count = self._count(examples)
        update = self.learner.update(examples, self._loss_on(examples), count, lr)
        return {name: total / count for name, total in update.sums.items()} | self._metrics(examples, update, count)

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        """Return `eval_loss` and any further metrics."""
        sums, count = Counter[str](), 0
        for examples in batches:
            sums.update(self.learner.measure(examples, self._loss_on(examples)))
            count += self._count(examples)
        return {f"eval_{name}": total / count for name, total in sums.items()}

    def events(self) -> list[Event]:
        """Return what users should see of the latest step, besides its metrics."""
        return []

    def state(self) -> State[TensorShard]:
        """The export takes its weights from the part called "policy"."""
        state = State[TensorShard]().add("signal", self.signal.state()).add("policy", self.learner.state())
        if self._code_digests:
            try:
                own = json.loads(json.dumps(self.state_dict()))
            except (TypeError, ValueError) as error:
                message = f"the state_dict of {self.settings.type} holds more than JSON values"
                raise Diagnosis(
                    "bad-objective", message, saw=describe(error), help="use .tolist() on tensors"
                ) from error
            state.values |= {"code_digests": self._code_digests, "custom": own}
        return state.add("reference", self.reference.state()) if self.reference else state

    def load_state(self, state: State[StoredTensor]) -> None:
        self.signal = DataSignal.of(state.part("signal"))
        self.learner.load_state(state.part("policy"))
        if self.reference:
            self.reference.load_state(state.part("reference"))
        for spec, digest in state.values.get("code_digests", {}).items():
            if self._code_digests.get(spec) != digest:  # mending it is a reason to stop and resume
                self.engine.reporter.warn(f"the file of {spec} has changed since the checkpoint")
        if "custom" in state.values:
            self.load_state_dict(json.loads(json.dumps(state.values["custom"])))

    # What the checks call.

    def probe_loss(self, examples: Sequence[Example]) -> float:
        """Return a loss that follows from the weights alone, by which the guards see what training has done."""
        return self.evaluate([examples])["eval_loss"]

    def check_start(self, examples: Sequence[Example], loss: float) -> str:
        """Check the model as it was loaded, given the `probe_loss` of these examples. Say in words what was found."""
        if self.reference:
            self.reference.require_equal_to_policy(sequences_of(examples), "the first loss would be off")
        if self.settings.is_custom and type(self).loss is not Objective.loss:
            self._require_sum(examples[0])
        return f"the starting model's loss on {len(examples)} of the examples is {loss:.2f}"

    def rehearse(self, examples: Sequence[Example], heaviest: bool) -> Metrics:
        """Take a step that moves no weight."""
        return self.step(examples, 0.0)

    def had_nothing_to_learn(self, metrics: Metrics) -> bool:
        return abs(metrics["loss"]) < LEARNED_BY_HEART

    def faults(self, step: int, is_last: bool) -> list[Diagnosis]:
        """Return what only this objective can know to be wrong after that step."""
        found = self.signal.faults() if is_last else []
        return found + (self.reference.faults(step, is_last) if self.reference else [])

    def _count(self, examples: Sequence[Example]) -> int:
        if not (isinstance(count := self.count(examples), int | float) and count > 0):
            message = f"the count of {self.settings.type} is {count!r}, and should be a number above 0"
            raise Diagnosis("bad-objective", message, at=str(examples[0].place))
        return count

    def _score_by_reference(self, examples: Sequence[Example]) -> None:
        """This comes before the policy's own pass, since the reference's weights are swapped in for it."""
        if self.reference:
            self._reference_by_key = self.reference.cached_log_probs(sequences_of(examples))

    def _loss_on(self, examples: Sequence[Example]) -> LossFunction:
        self._score_by_reference(examples)

        def sums(batch: list[Example]) -> dict[str, Tensor]:
            found = self.loss(batch)
            found = found if isinstance(found, dict) else {"loss": found}
            if "loss" not in found or not all(isinstance(each, Tensor) for each in found.values()):
                hint = 'return a tensor, or a dict of tensors that has "loss"'
                raise Diagnosis("bad-objective", f"the loss of {self.settings.type} is {found!r:.200}", help=hint)
            if torch.is_grad_enabled() and not found["loss"].requires_grad:
                message = f"the loss of {self.settings.type} does not depend on the policy"
                raise Diagnosis("bad-objective", message, help="use torch operations, and do not detach it")
            if taken := found.keys() & {"grad_norm", "tokens", "supervised_tokens", "lr", "seconds", "step"}:
                raise Diagnosis(
                    "bad-objective", f"{min(taken)} is a metric of every run", help="give yours another name"
                )
            return {name: each.sum() if each.ndim else each for name, each in found.items()}

        return sums

    def _require_sum(self, example: Example) -> None:
        """A mean over the micro-batch would make the result depend on the hardware, which decides the micro-batch."""
        loss = self._loss_on([example])
        [once] = self.learner.map([example], lambda batch: [loss(batch)["loss"]])
        [twice] = self.learner.map([example], lambda batch: [loss(batch * 2)["loss"]])
        exact = self.policy.hardware.precision == "fp32"
        if not math.isclose(twice, 2 * once, rel_tol=0.01 if exact else 0.2, abs_tol=1e-3 if exact else 0.1):
            saw = f"it is {once:.4g} for one example, and {twice:.4g} for a micro-batch of two copies of it"
            hint = "return the sum over the micro-batch, not the mean; `count` says what a step's sum is divided by"
            raise Diagnosis("bad-objective", f"the loss of {self.settings.type} is not a sum", saw=saw, help=hint)

    def _metrics(self, examples: Sequence[Example], update: Update, count: int) -> Metrics:
        return {
            "loss": update.sums["loss"] / count,
            "grad_norm": update.grad_norm,
            "tokens": sum(example.tokens for example in examples),
            "supervised_tokens": sum(self.policy.inputs.supervised(examples)),
        }
