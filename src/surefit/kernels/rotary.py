"""Rotary position embedding that writes its result once, where the plain form makes five tensors."""

from typing import Any

import torch
from torch import Tensor

from surefit.kernels.compiling import compilable


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Equals `heads * cos + rotate_half(heads) * sin`, for [batch, heads, tokens, dim] and [batch, tokens, dim]."""
    return _Rotated.apply(heads, cos[:, None].to(heads.dtype), sin[:, None].to(heads.dtype))


@compilable
def _turned(heads: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    result, (first, second) = heads * cos, heads.chunk(2, -1)
    result[..., : first.shape[-1]].addcmul_(second, first_sin, value=-sign)
    result[..., first.shape[-1] :].addcmul_(first, second_sin, value=sign)
    return result


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _turned(heads, cos, first, second, 1)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _turned(d_outputs, cos, second, first, -1), None, None
