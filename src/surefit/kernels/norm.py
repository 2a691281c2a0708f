"""RMS normalization that saves its input and one number a token, where the plain form saves several copies."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from surefit.kernels.dispatch import triton_kernels, with_triton
from surefit.kernels.torch_compile import compilable


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return `weight * inputs * rsqrt(mean(inputs ** 2) + eps)`, computed in fp32."""
    if inputs.is_cuda and inputs.dtype == weight.dtype:  # torch already has one kernel for each direction.
        with torch.autocast("cuda", enabled=False):
            return functional.rms_norm(inputs, weight.shape, weight, eps)
    return _RmsNorm.apply(inputs, None, weight, eps)[0]


def residual_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return `residual + update` normalized, and the sum itself. One backward pass adds the gradients of both."""
    if residual.is_cuda and not triton_kernels.handles("norm", residual):
        total = residual if update is None else residual + update
        return rms_norm(total, weight, eps), total
    return _RmsNorm.apply(residual, update, weight, eps)


@with_triton("norm")
@compilable
def _normalized(inputs: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    total = inputs if update is None else inputs + update
    length = torch.linalg.vector_norm(total, dim=-1, keepdim=True, dtype=torch.float32)
    rstd = length.square_().div_(total.shape[-1]).add_(eps).rsqrt_()
    return (total * rstd).mul_(weight).to(torch.promote_types(total.dtype, weight.dtype)), total, rstd


@with_triton("norm")
@compilable
def _gradients(
    d_outputs: Tensor, d_total: Tensor | None, total: Tensor, weight: Tensor, rstd: Tensor, weight_grad: bool
) -> tuple[Tensor, Tensor | None]:
    d_inputs = d_outputs * rstd
    product = d_inputs * total
    d_weight = product.flatten(0, -2).sum(0) if weight_grad else None
    along = product.mul_(weight).mean(-1, keepdim=True).mul_(rstd.square())
    d_inputs = d_inputs.mul_(weight).addcmul_(total, along, value=-1).to(total.dtype)
    return d_inputs if d_total is None else d_inputs.add_(d_total), d_weight


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        outputs, total, rstd = _normalized(inputs, update, weight, eps)
        ctx.save_for_backward(total, weight, rstd)
        ctx.set_materialize_grads(False)
        return outputs, total

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor | None, d_total: Tensor | None) -> tuple[Tensor | None, ...]:
        d_weight = None
        if d_outputs is not None:
            total, weight, rstd = ctx.saved_tensors
            d_total, d_weight = _gradients(d_outputs, d_total, total, weight, rstd, ctx.needs_input_grad[2])
        return d_total, d_total if ctx.needs_input_grad[1] else None, d_weight, None
