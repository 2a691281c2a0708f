"""Sends a call to its Triton kernel where that is on, and otherwise to the torch function that the kernel must equal.

Triton is imported on first use. A kernel that cannot be imported, built or launched is switched off, and its torch
function does the work. The two save the same tensors, so either may do the backward pass of the other.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from surefit.core.diagnoses import describe
from surefit.kernels.torch_compile import compiling

Function = TypeVar("Function", bound=Callable[..., tuple[Tensor | None, ...]])

# This is what a run loses when each kernel is off.
FALLBACK_COSTS = {
    "norm": "a residual sum and its normalization take separate passes over memory",
    "rotary": "a rotation takes six kernel launches instead of one",
    "swiglu": "a gated activation takes twice the passes over memory",
    "loss": "each slice of logits is copied to fp32 and read about six times instead of twice",
}
# These relative errors are for a single call, in which rounding does not add up as it does through a model.
HALF_TOLERANCE, FULL_TOLERANCE = 3e-2, 1e-3


@dataclass
class TritonKernels:
    device: str | None = None  # They run on tensors of this device type.
    failures: dict[str, str] = field(default_factory=dict)  # This gives the reason for each kernel that is off.
    comparing: bool = False  # While this is set, each call is also made in torch and compared.

    def handles(self, name: str, tensor: Tensor) -> bool:
        return tensor.device.type == self.device and name not in self.failures and not compiling.on

    def reset(self) -> None:
        self.device, self.failures, self.comparing = None, {}, False


triton_kernels = TritonKernels()


@contextmanager
def torch_only() -> Iterator[None]:
    """Run every kernel as its uncompiled torch function inside this context."""
    before, triton_kernels.device, compiling.on = (triton_kernels.device, compiling.on), None, False
    try:
        yield
    finally:
        triton_kernels.device, compiling.on = before


def fallback_message(names: list[str], reason: str) -> str:
    costs = "; ".join(FALLBACK_COSTS[name] for name in names)
    return f"steps are slower, because the Triton kernel for {', '.join(names)} is off ({reason}): {costs}"


def with_triton(name: str, overwrites: bool = False) -> Callable[[Function], Function]:
    """Pair a torch function with the launcher of the same name in `triton/<name>.py`.

    With `overwrites`, both may overwrite their first argument. It then holds a result if their last argument is true.
    """

    def decorate(plain: Function) -> Function:
        module, launcher = f"surefit.kernels.triton.{name}", plain.__name__.lstrip("_")

        @wraps(plain)
        def dispatch(first: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
            if not (triton_kernels.handles(name, first) and first.numel()):
                return plain(first, *rest)
            scratch = first.clone() if overwrites and triton_kernels.comparing else first
            try:
                found = getattr(import_module(module), launcher)(scratch, *rest)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # noqa: BLE001 - it may come from Python, LLVM, a C compiler or the driver
                triton_kernels.failures[name] = describe(error)
                if not triton_kernels.comparing:
                    warnings.warn(fallback_message([name], describe(error)), RuntimeWarning, stacklevel=2)
                return plain(first, *rest)
            if not triton_kernels.comparing:
                return found
            expected = plain(first, *rest)
            is_half = any(isinstance(each, Tensor) and each.element_size() == 2 for each in (first, *rest))
            for one, other in [*zip(found, expected, strict=True)] + [(scratch, first)] * (overwrites and rest[-1]):
                if reason := _difference(one, other, HALF_TOLERANCE if is_half else FULL_TOLERANCE):
                    triton_kernels.failures[name] = reason
            return expected

        return cast(Function, dispatch)

    return decorate


def _difference(found: Tensor | None, expected: Tensor | None, allowed: float) -> str | None:
    if found is expected or expected is None or not expected.isfinite().all():
        return None
    if found is None or found.shape != expected.shape:
        return "its results have a different shape from torch's"
    error = float((found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-4))
    return None if error <= allowed else f"its results differ by {error:.1e} from torch's"
