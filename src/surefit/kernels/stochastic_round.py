"""Stochastic rounding from fp32 to 16 bits, which keeps on average a change far below one step of the result."""

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # Each dtype lacks this many low bits of fp32's mantissa.


def rounding_noise(like: Tensor) -> Tensor:
    """Draw noise for bf16. Each step seeds the default generator, so a resumed run rounds as an unbroken one does."""
    return torch.randint(1 << DROPPED_BITS[torch.bfloat16], like.shape, dtype=torch.int32, device=like.device)


def round_into(target: Tensor, values: Tensor, noise: Tensor) -> Tensor:
    """Round each fp32 value away from zero with the probability of its remainder. `values` is overwritten."""
    values.nan_to_num_(torch.inf, torch.inf, -torch.inf)  # The carry would turn CUDA's NaN, all ones, into a zero.
    values.view(torch.int32).add_(noise).bitwise_and_(-1 << DROPPED_BITS[target.dtype])
    return target.copy_(values)


def copy_unbiased(target: Tensor, values: Tensor) -> None:
    """Rounding to the nearest would undo every update that has not yet added up to half a step of bf16."""
    if (values.dtype, target.dtype) == (torch.float32, torch.bfloat16):
        round_into(target, values.clone(), rounding_noise(values))
    else:
        target.copy_(values)
