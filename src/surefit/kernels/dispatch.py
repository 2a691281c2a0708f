"""Sends a call to its Triton kernel where that is on, and otherwise to the torch function that the kernel must equal.

Triton is imported on first use. A kernel that cannot be imported, built or launched is switched off, and its torch
function does the work. The two save the same tensors, so either may do the backward pass of the other.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from surefit.core.diagnoses import describe
from surefit.kernels.torch_compile import compiling

Function = TypeVar("Function", bound=Callable[..., tuple[Tensor | None, ...]])

# What the torch function costs beside each kernel.
COSTS = {
    "norm": "a residual sum and its normalization take separate passes over memory",
    "rotary": "a rotation takes six launches in place of one",
    "swiglu": "a gated activation takes twice the passes over memory",
    "loss": "each slice of logits is copied to fp32 and passed over about six times in place of two",
}
# For one call, whose roundings do not add up as a model's do.
HALF_TOLERANCE, FULL_TOLERANCE = 3e-2, 1e-3


@dataclass
class TritonKernels:
    device: str | None = None  # the kind on which they run
    failures: dict[str, str] = field(default_factory=dict)  # why a kernel is off
    comparing: bool = False  # whether each call is made both ways

    def serve(self, name: str, tensor: Tensor) -> bool:
        return tensor.device.type == self.device and name not in self.failures and not compiling.on

    def reset(self) -> None:
        self.device, self.failures, self.comparing = None, {}, False


triton_kernels = TritonKernels()  # of this process


def why_off(names: list[str], reason: str) -> str:
    costs = "; ".join(COSTS[name] for name in names)
    return f"torch stands in for Triton's kernel for {', '.join(names)} ({reason}), so steps are slower: {costs}"


def with_triton(name: str, overwrites: bool = False) -> Callable[[Function], Function]:
    """The kernel is the function of the same name in `triton/<name>.py`.

    With `overwrites`, both may spoil their first argument, and leave a result there if their last one is true.
    """

    def decorate(plain: Function) -> Function:
        module, launcher = f"surefit.kernels.triton.{name}", plain.__name__.lstrip("_")

        @wraps(plain)
        def either(first: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
            if not (triton_kernels.serve(name, first) and first.numel()):
                return plain(first, *rest)
            own = first.clone() if overwrites and triton_kernels.comparing else first
            try:
                found = getattr(import_module(module), launcher)(own, *rest)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # noqa: BLE001 - it may come from Python, LLVM, a C compiler or the driver
                triton_kernels.failures[name] = describe(error)
                if not triton_kernels.comparing:
                    warnings.warn(why_off([name], describe(error)), RuntimeWarning, stacklevel=2)
                return plain(first, *rest)
            if not triton_kernels.comparing:
                return found
            expected = plain(first, *rest)
            is_half = any(isinstance(each, Tensor) and each.element_size() == 2 for each in (first, *rest))
            for one, other in [*zip(found, expected, strict=True)] + [(own, first)] * (overwrites and rest[-1]):
                if reason := _difference(one, other, HALF_TOLERANCE if is_half else FULL_TOLERANCE):
                    triton_kernels.failures[name] = reason
            return expected

        return cast(Function, either)

    return decorate


def _difference(found: Tensor | None, expected: Tensor | None, allowed: float) -> str | None:
    if found is expected or expected is None or not expected.isfinite().all():
        return None
    if found is None or found.shape != expected.shape:
        return "results differ in shape"
    error = float((found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-4))
    return None if error <= allowed else f"results differ by {error:.1e}"
