"""Matrix products in fp32 on a CPU, by oneDNN where that is the faster library."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from surefit.kernels.precision import compute_dtype

FEWEST_OPERATIONS = 1 << 22  # a new shape costs oneDNN about a millisecond


@cache
def prefers_onednn() -> bool:
    """torch gives fp32 to MKL, which leaves AVX-512 unused on AMD's processors, and so has half the speed.

    It is not decided by timing, so that a resumed run rounds as it did before.
    """
    found = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and found.get("avx512_f") and "AMD" in found.get("cpu_name", ""))


def takes_onednn(left: Tensor, columns: int) -> bool:
    is_large = left.numel() * columns >= FEWEST_OPERATIONS
    return left.is_cpu and is_large and left.dtype == compute_dtype(left) == torch.float32 and prefers_onednn()


def product(left: Tensor, right: Tensor) -> Tensor:
    """Equals `left @ right`, but has no gradient."""
    if takes_onednn(left, right.shape[1]):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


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
