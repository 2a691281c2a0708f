"""Stochastic rounding to bf16, under which a change far below one step of bf16 is kept on average."""

import torch
from torch import Tensor

DROPPED_BITS = 16  # bf16 is the upper half of fp32


def rounding_noise(like: Tensor) -> Tensor:
    """Draw from the default generator, which each step seeds, so that a resumed run rounds as the unbroken one."""
    return torch.randint(1 << DROPPED_BITS, like.shape, dtype=torch.int32, device=like.device)


def round_into(target: Tensor, values: Tensor, noise: Tensor) -> None:
    """Round each fp32 value away from zero with the probability of its remainder. `values` is overwritten."""
    values.nan_to_num_(torch.inf, torch.inf, -torch.inf)  # the carry would turn CUDA's NaN, all ones, into a zero
    values.view(torch.int32).add_(noise).bitwise_and_(-1 << DROPPED_BITS)
    target.copy_(values)


def copy_unbiased(target: Tensor, values: Tensor) -> None:
    """Rounding to the nearest would undo every update that has not yet added up to half a step of bf16."""
    if (values.dtype, target.dtype) == (torch.float32, torch.bfloat16):
        round_into(target, values.clone(), rounding_noise(values))
    else:
        target.copy_(values)
