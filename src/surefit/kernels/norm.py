"""RMS normalization that saves its input and one number a token, where the plain form saves several copies."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefit.kernels.compiling import compilable


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Equals `weight * inputs * rsqrt(mean(inputs ** 2) + eps)`, computed in fp32."""
    if inputs.is_cuda and inputs.dtype == weight.dtype:
        with torch.autocast("cuda", enabled=False):
            return functional.rms_norm(inputs, weight.shape, weight, eps)
    return _RmsNorm.apply(inputs, weight, eps)


@compilable
def _normalized(inputs: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    shrink = length.square_().div_(inputs.shape[-1]).add_(eps).rsqrt_()
    return (inputs * shrink).mul_(weight).to(torch.promote_types(inputs.dtype, weight.dtype)), shrink


@compilable
def _gradients(
    d_outputs: Tensor, inputs: Tensor, weight: Tensor, shrink: Tensor, weight_learns: bool
) -> tuple[Tensor, Tensor | None]:
    d_inputs = d_outputs * shrink
    product = d_inputs * inputs
    d_weight = product.flatten(0, -2).sum(0) if weight_learns else None
    along = product.mul_(weight).mean(-1, keepdim=True).mul_(shrink.square())
    return d_inputs.mul_(weight).addcmul_(inputs, along, value=-1).to(inputs.dtype), d_weight


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        outputs, shrink = _normalized(inputs, weight, eps)
        ctx.save_for_backward(inputs, weight, shrink)
        return outputs

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, shrink = ctx.saved_tensors
        return *_gradients(d_outputs, inputs, weight, shrink, ctx.needs_input_grad[1]), None
