"""Rotary position embedding that writes its result once, where the plain form makes five tensors."""

from typing import Any

import torch
from torch import Tensor

from surefit.kernels.dispatch import with_triton
from surefit.kernels.torch_compile import compilable


def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x * cos + rotate_half(x) * sin` for both. `x` is [batch, heads, tokens, dim], and `cos` lacks heads."""
    return _Rotary.apply(query, key, cos, sin)


@with_triton("rotary")
@compilable
def _rotate_heads(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> tuple[Tensor, Tensor]:
    cos, sines = cos[:, None].to(query.dtype), sin[:, None].to(query.dtype).chunk(2, -1)
    (first_sin, second_sin), sign = sines[::-1] if backward else sines, -1 if backward else 1

    def rotate(heads: Tensor) -> Tensor:
        result, (first, second) = heads * cos, heads.chunk(2, -1)
        result[..., : first.shape[-1]].addcmul_(second, first_sin, value=-sign)
        result[..., first.shape[-1] :].addcmul_(first, second_sin, value=sign)
        return result

    return rotate(query), rotate(key)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotate_heads(query, key, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, d_query: Tensor, d_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotate_heads(d_query, d_key, cos, sin, True), None, None
