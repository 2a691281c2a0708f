"""Finds the first module in which a value stops being finite."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn


class Origin(NamedTuple):
    module: str
    in_gradient: bool  # whether the fault is in the gradient of the module's output, and not in the output


class NanTrace:
    """Inner modules return before outer ones, so the first bad output that is seen is the innermost one."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.peaks: dict[str, float] = {}  # each module's largest finite output

    def clear(self) -> None:
        self.origin, self.peaks = None, {}

    @contextmanager
    def tracing(self, network: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in network.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(self._output, name)))
            yield

    def _output(self, name: str, _: nn.Module, __: Any, outputs: Any) -> None:
        # Only the first output is checked, since later ones hold masks that contain minus infinity.
        output = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        if not isinstance(output, Tensor) or not output.is_floating_point() or not output.numel():
            return
        peak = output.detach().abs().max()
        if peak.isfinite():
            self.peaks[name] = max(float(peak), self.peaks.get(name, 0.0))
        else:
            self.origin = self.origin or Origin(name, False)
        if output.requires_grad:
            output.register_hook(partial(self._gradient, name))

    def _gradient(self, name: str, gradient: Tensor | None) -> None:
        if not self.origin and gradient is not None and not gradient.isfinite().all():
            self.origin = Origin(name, True)
