"""Matrix products in fp32 on a CPU, by oneDNN where that is the faster library, and helpers for any device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

FEWEST_OPERATIONS = 1 << 22  # Each new shape costs oneDNN about a millisecond, so small products stay with torch.
ELEMENTS_ADDED_AT_ONCE = 1 << 21


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a product with this tensor is computed, given any autocast."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


@cache
def prefers_onednn() -> bool:
    """torch gives fp32 to MKL, which leaves AVX-512 unused on AMD's processors, and so has half the speed.

    The choice is not made by timing, so that a resumed run rounds as it did before.
    """
    found = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and found.get("avx512_f") and "AMD" in found.get("cpu_name", ""))


def uses_onednn(left: Tensor, columns: int) -> bool:
    is_large = left.numel() * columns >= FEWEST_OPERATIONS
    return left.is_cpu and is_large and left.dtype == compute_dtype(left) == torch.float32 and prefers_onednn()


def product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, with no gradient."""
    if uses_onednn(left, right.shape[1]):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to an fp32 total. On a CPU, no second tensor of its size is made."""
    if left.dtype == total.dtype and not uses_onednn(left, right.shape[1]):
        total.addmm_(left, right)
        return
    size = max(1, ELEMENTS_ADDED_AT_ONCE // total.shape[1]) if total.is_cpu else len(total)
    for rows, part in zip(total.split(size), left.split(size), strict=True):
        rows += product(part, right)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight).view(*inputs.shape[:-1], len(weight))
    return outputs if bias is None else outputs + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return product(inputs, weight.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        d_inputs = product(d_outputs, weight) if ctx.needs_input_grad[0] else None
        return d_inputs, None if inputs is None else product(d_outputs.T, inputs)
