"""Adds a LoRA update to a frozen weight, without losing it to the weight's precision."""

import numpy as np
import torch
from torch import Tensor

from surefit.kernels.stochastic_round import DROPPED_BITS, round_into
from surefit.kernels.transfer import to_device


def merged(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Return `weight + scale * left @ right` as a new tensor of the weight's dtype.

    An adapter's update is mostly less than half a step of a 16-bit weight, so rounding to the nearest would lose it.
    Stochastic rounding keeps it on average, and its noise is the same on every device.
    """
    with torch.autocast(weight.device.type, enabled=False):
        exact = weight.to(torch.float32, copy=True).addmm_(left.float(), right.float(), alpha=scale)
    if weight.dtype == torch.float32:
        return exact
    raw = np.random.PCG64(0).random_raw(sum(weight.shape)) >> (64 - DROPPED_BITS[weight.dtype])
    rows, columns = to_device(torch.from_numpy(raw.astype(np.int32)), weight.device).split(list(weight.shape))
    # A row's number xor a column's is uniform, and independent between any two elements.
    return round_into(torch.empty_like(weight), exact, rows[:, None] ^ columns)
