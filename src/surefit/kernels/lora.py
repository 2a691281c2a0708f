"""Frozen linear layers and their LoRA updates as one operation, which writes each large tensor once.

Every step is a matrix product, which cuBLAS and MKL do best. The saving lies in the operations between them: layers
with one input share the products with A, the scale goes into the products, and one copy casts many matrices.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from surefit.kernels.matmul import compute_dtype, product, uses_onednn


class FrozenLinear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    scale: float  # This multiplies the layer's LoRA update.


def stacked(groups: Sequence[Sequence[Tensor]], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return `torch.cat(group).to(dtype)` for each group of matrices."""
    matrices = [matrix for group in groups for matrix in group]
    if len(matrices) == len(groups) and all(matrix.dtype == dtype for matrix in matrices):
        return tuple(matrices)
    return _Stacked.apply([[len(matrix) for matrix in group] for group in groups], dtype, *matrices)


def lora_linears(inputs: Tensor, layers: Sequence[FrozenLinear], a: Tensor, b: Tensor) -> list[Tensor]:
    """Return `linear(inputs, weight, bias) + linear(linear(inputs, a), b) * scale` for each layer.

    The layers must have the same rank. `a` and `b` hold the matrices of them all, `stacked` in the compute dtype.
    """
    flat = inputs.reshape(-1, inputs.shape[-1]).to(a.dtype)
    with torch.autocast(inputs.device.type, enabled=False):
        outputs = _LoraLinear.apply(flat, a, b, layers, *(layer.weight.to(a.dtype) for layer in layers))
    return [each.view(*inputs.shape[:-1], each.shape[1]) for each in outputs]


def add_lora_update(outputs: Tensor, inputs: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Return `outputs + linear(linear(inputs, a), b) * scale`, where any kind of layer gave the `outputs`."""
    low = functional.linear(inputs.reshape(-1, inputs.shape[-1]).to(compute_dtype(a)), a) * scale
    return torch.addmm(outputs.reshape(len(low), len(b)).to(low.dtype), low, b.T).view(outputs.shape).to(outputs.dtype)


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heights: list[list[int]], dtype: torch.dtype, *matrices: Tensor) -> tuple[Tensor, ...]:
        ctx.heights, ctx.dtype = heights, matrices[0].dtype
        stacks, parts = [], list[Tensor]()
        for group in heights:
            first = matrices[len(parts)]
            stacks.append(first.new_empty(sum(group), first.shape[1], dtype=dtype))
            parts += stacks[-1].split(group)
        torch._foreach_copy_(parts, matrices)
        return tuple(stacks)

    @staticmethod
    def backward(ctx: Any, *d_stacks: Tensor) -> tuple[Tensor | None, ...]:
        wide = list(d_stacks)
        if d_stacks[0].dtype != ctx.dtype:
            wide = [torch.empty_like(each, dtype=ctx.dtype) for each in d_stacks]
            torch._foreach_copy_(wide, d_stacks)
        return None, None, *(part for each, rows in zip(wide, ctx.heights, strict=True) for part in each.split(rows))


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, a: Tensor, b: Tensor, layers: Sequence[FrozenLinear], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        low = inputs @ a.T  # [tokens, layers * rank]
        ctx.save_for_backward(inputs, low, a, b, *weights)
        ctx.scales, ctx.widths = [layer.scale for layer in layers], [len(weight) for weight in weights]
        outputs = []
        for layer, weight, low_i, b_i in zip(
            layers, weights, low.chunk(len(layers), 1), b.split(ctx.widths), strict=True
        ):
            out = product(inputs, weight.T).addmm_(low_i, b_i.T, alpha=layer.scale)
            outputs.append(out if layer.bias is None else out.add_(layer.bias))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low, a, b, *weights = ctx.saved_tensors
        d_low, d_b, count = torch.empty_like(low), torch.empty_like(b), len(weights)
        parts = low.chunk(count, 1), d_low.chunk(count, 1), b.split(ctx.widths), d_b.split(ctx.widths)
        for d_out, scale, low_i, d_low_i, b_i, d_b_i in zip(d_outputs, ctx.scales, *parts, strict=True):
            d_low_i.addmm_(d_out, b_i, beta=0, alpha=scale)
            d_b_i.addmm_(d_out.T, low_i, beta=0, alpha=scale)
        d_inputs = None
        if ctx.needs_input_grad[0]:
            d_inputs = d_low @ a
            for d_out, weight in zip(d_outputs, weights, strict=True):
                if uses_onednn(d_out, weight.shape[1]):
                    d_inputs += product(d_out, weight)
                else:
                    d_inputs.addmm_(d_out, weight)
        return d_inputs, d_low.T @ inputs, d_b, None, *[None] * count
