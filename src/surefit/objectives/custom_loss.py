"""Loads a user's own loss function, `objective.loss: FILE.py:NAME`, and calls it."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from surefit.config import ObjectiveConfig
from surefit.core.diagnoses import Diagnosis
from surefit.core.user_code import load_named

CODE = "bad-objective"


class CustomLoss:
    """The function gets one answer or pair at a time, so the cut of a step into micro-batches cannot change it."""

    @classmethod
    def of(cls, settings: ObjectiveConfig, offered: Sequence[str]) -> Self | None:
        return cls(settings.custom_loss, offered) if settings.custom_loss else None

    def __init__(self, spec: str, offered: Sequence[str]) -> None:
        """The function gets, by name, those of the `offered` arguments that it lists."""
        self._spec, self._function = spec, load_named(spec, CODE)
        parameters = inspect.signature(self._function).parameters.values()
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.takes = [name for name in offered if takes_any or name in (each.name for each in parameters)]
        needed = (each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD)
        if unknown := next((name for name in needed if name not in offered), None):
            message = f"{spec} takes `{unknown}`, which this objective does not give a loss"
            raise Diagnosis(CODE, message, help=f"name its parameters from: {', '.join(offered)}")

    def __call__(self, **arguments: Sequence[Any]) -> Tensor:
        """Each argument has a value for each answer or pair. Return the summed loss of each."""
        calls = zip(*(arguments[name] for name in self.takes), strict=True)
        losses = [self._function(**dict(zip(self.takes, values, strict=True))) for values in calls]
        for loss in losses or [None]:
            if not isinstance(loss, Tensor) or (torch.is_grad_enabled() and not loss.requires_grad):
                message = f"{self._spec} did not return a tensor that depends on the policy's log-probabilities"
                raise Diagnosis(CODE, message, saw=repr(loss)[:200], help="use torch operations, and do not detach it")
        return torch.stack([loss.sum() for loss in losses])
