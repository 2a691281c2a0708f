"""Holds a user's objective to the rules that the built-in ones follow, so that a mistake in it gets a diagnosis."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from surefit.core.diagnoses import Diagnosis, describe
from surefit.data.examples import Example
from surefit.objectives.base import Metrics, Objective

OF_EVERY_STEP = ("grad_norm", "tokens", "supervised_tokens")
OF_THE_LOOP = ("lr", "seconds", "step")
SET_BY_BASE = {"config", "settings", "policy", "engine", "signal", "learner", "reference"}


class CheckedObjective(Objective):
    """This class comes before the user's among the bases, so `super()` here is the user's code."""

    _output_scale = 1.0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not vars(self).keys() >= SET_BY_BASE:
            raise self._mistake("does not call super().__init__", "call super().__init__(config, policy, engine) first")

    def __setattr__(self, name: str, value: Any) -> None:
        is_method = callable(getattr(Objective, name, None))
        if is_method or (name in SET_BY_BASE and type(vars(self).get(name, value)) is not type(value)):
            raise self._mistake(f"sets self.{name}, which surefit.Objective uses", "give yours another name")
        super().__setattr__(name, value)

    def loss(self, batch: list[Example]) -> dict[str, Tensor]:
        found = super().loss(batch)
        found = found if isinstance(found, dict) else {"loss": found}
        if "loss" not in found or not all(isinstance(each, Tensor) for each in found.values()):
            hint = 'return a tensor, or a dict of tensors that has "loss"'
            raise self._mistake(f"returns {found!r:.200} from `loss`", hint)
        if torch.is_grad_enabled() and not found["loss"].requires_grad:
            hint = "use torch operations, and do not detach it"
            raise self._mistake("has a loss that does not depend on the policy", hint)
        if taken := found.keys() & {*OF_EVERY_STEP, *OF_THE_LOOP}:
            raise self._mistake(f"has a metric called {min(taken)}, as every run has", "give yours another name")
        return {name: each.sum() for name, each in found.items()}

    def count(self, examples: Sequence[Example]) -> int:
        if not (isinstance(count := super().count(examples), int | float) and count > 0):
            raise self._mistake(f"returns {count!r} from `count`", "return a number above 0")
        return count

    def step(self, examples: Sequence[Example], lr: float, number: int = 1) -> Metrics:
        return self._as_numbers("step", super().step(examples, lr, number), ("loss", *OF_EVERY_STEP))

    def evaluate(self, batches: Iterable[Sequence[Example]]) -> Metrics:
        return self._as_numbers("evaluate", super().evaluate(batches), ("eval_loss",))

    def state_dict(self) -> dict[str, Any]:
        """Return a copy, so that the rehearsal can undo what its steps change."""
        state = super().state_dict()
        try:
            return json.loads(json.dumps(state))
        except (TypeError, ValueError) as error:
            hint = f"use .tolist() on a tensor ({describe(error)})"
            raise self._mistake("returns more than JSON values from `state_dict`", hint) from error

    def log_probs(self, batch: list[Example]) -> list[Tensor]:
        found = super().log_probs(batch)
        return found if self._output_scale == 1 else [each * self._output_scale for each in found]

    def scores(self, batch: list[Example]) -> Tensor:
        return super().scores(batch) * self._output_scale

    def check_start(self, examples: Sequence[Example], loss: float) -> str:
        """Refuse a mean over the micro-batch, which would make the result depend on the hardware.

        The policy's outputs are scaled for this, since a loss of log-ratios is 0 while it equals its reference.
        """
        for scale in (0.5, 1.5) if self._defines_loss else ():
            self._output_scale = scale
            once, twice = (self._sums_over_copies(examples[0], copies) for copies in (1, 2))
            for name, one in once.items():
                if self._is_no_sum(name, one, twice.get(name, 0.0)):
                    saw = f"it is {one:.4g} for one example, and {twice[name]:.4g} for two copies of it"
                    hint = "return the sum over the micro-batch, not the mean; `count` says what it is divided by"
                    raise self._mistake(f"returns a {name} that is not a sum", hint, saw)
        self._output_scale = 1.0
        return super().check_start(examples, loss)

    @property
    def _defines_loss(self) -> bool:
        return type(self).__bases__[-1].loss is not Objective.loss  # type: ignore[attr-defined]

    def _sums_over_copies(self, example: Example, copies: int) -> dict[str, float]:
        loss = self._loss_on([example])
        return self.learner.measure([example], lambda batch: loss(batch * copies))

    def _is_no_sum(self, name: str, once: float, twice: float) -> bool:
        """Rounding may flip a count such as an accuracy, so a metric is refused only if it does not grow at all."""
        rounding = 0.01 if self.policy.hardware.precision == "fp32" else 0.2
        if name == "loss":
            return not math.isclose(twice, 2 * once, rel_tol=rounding, abs_tol=rounding / 10)
        return abs(once) > rounding and math.isclose(twice, once, rel_tol=0.01)

    def _as_numbers(self, method: str, metrics: Any, needed: tuple[str, ...]) -> Metrics:
        try:
            numbers = {name: value if type(value) is int else float(value) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            numbers = {}
        if not numbers.keys() >= set(needed) or numbers.keys() & set(OF_THE_LOOP):
            hint = f"return what super().{method} does, with any further numbers under names of your own"
            raise self._mistake(f"returns {metrics!r:.200} from `{method}`", hint)
        return numbers

    def _mistake(self, text: str, hint: str, saw: str = "") -> Diagnosis:
        return Diagnosis("bad-objective", f"{type(self).__name__} {text}", saw=saw, help=hint)
