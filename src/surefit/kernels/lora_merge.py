"""Adds a LoRA update to a frozen weight, without losing it to the weight's precision."""

import numpy as np
import torch
from torch import Tensor

from surefit.kernels.transfer import to_device

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of an fp32 number


def merged(weight: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Return `weight + scale * left @ right` as a new tensor of the weight's type.

    An adapter's update is mostly less than half a step of a 16-bit weight, so rounding to the nearest would give the
    weight back. It is rounded stochastically, which keeps it on average, by noise that is the same on every device.
    """
    with torch.autocast(weight.device.type, enabled=False):
        exact = weight.to(torch.float32, copy=True).addmm_(left.float(), right.float(), alpha=scale)
    if weight.dtype == torch.float32:
        return exact
    bits, (rows, columns) = DROPPED_BITS[weight.dtype], weight.shape
    raw = np.random.PCG64(0).random_raw(rows + columns) >> (64 - bits)
    noise = to_device(torch.from_numpy(raw.astype(np.int32)), weight.device)
    # A row's number xor a column's is uniform, and independent between any two elements.
    exact.view(torch.int32).add_(noise[:rows, None] ^ noise[rows:]).bitwise_and_(-(1 << bits))
    return exact.to(weight.dtype)
