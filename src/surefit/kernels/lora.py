"""A frozen linear layer and its LoRA update as one operation, which writes each large tensor once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefit.kernels.precision import compute_dtype
from surefit.kernels.products import product


def lora_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Equals `linear(inputs, weight, bias) + linear(linear(inputs, a), b) * scale`."""
    dtype = compute_dtype(inputs)
    bias = None if bias is None else bias.to(dtype)
    flat = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    with torch.autocast(inputs.device.type, enabled=False):
        outputs = _LoraLinear.apply(flat, weight.to(dtype), bias, a.to(dtype), b.to(dtype), scale)
    return outputs.view(*inputs.shape[:-1], len(weight))


def with_update(outputs: Tensor, inputs: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Equals `outputs + linear(linear(inputs, a), b) * scale`, for a layer of any kind that gave the `outputs`."""
    low = functional.linear(inputs.reshape(-1, inputs.shape[-1]).to(compute_dtype(a)), a) * scale
    return torch.addmm(outputs.reshape(len(low), len(b)).to(low.dtype), low, b.T).view(outputs.shape).to(outputs.dtype)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        low = (inputs @ a.T).mul_(scale)  # [tokens, rank]
        ctx.save_for_backward(inputs, low, weight, a, b)
        ctx.scale = scale
        outputs = product(inputs, weight.T).addmm_(low, b.T)
        return outputs if bias is None else outputs.add_(bias)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low, weight, a, b = ctx.saved_tensors
        d_low = (d_outputs @ b).mul_(ctx.scale)
        d_inputs = product(d_outputs, weight).addmm_(d_low, a) if ctx.needs_input_grad[0] else None
        return d_inputs, None, None, d_low.T @ inputs, d_outputs.T @ low, None
