"""Dropout for a CPU, where torch draws one random number for each element, on one thread, at ten times the cost."""

from typing import Any

import torch
from torch import Tensor

LEVELS = 1 << 16  # A dropout rate is rounded to a multiple of 1 / LEVELS.


def draw_mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Return a byte mask that is 1 where an element is kept, and the factor that preserves the mean."""
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    bits = torch.empty(-(-like.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
    kept = bits.view(torch.int16)[: like.numel()] >= dropped - LEVELS // 2
    return kept.view(torch.uint8).view(like.shape), LEVELS / (LEVELS - dropped)


def masked(values: Tensor, kept: Tensor, factor: float) -> Tensor:
    return kept.to(values.dtype).mul_(values).mul_(factor)


def dropout(values: Tensor, rate: float) -> Tensor:
    return _Dropout.apply(values, rate)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rate: float) -> Tensor:
        kept, ctx.factor = draw_mask(values, rate)
        ctx.save_for_backward(kept)
        return masked(values, kept, ctx.factor)

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, None]:
        return masked(d_outputs, ctx.saved_tensors[0], ctx.factor), None
