"""Sums over sequences that lie end to end, in a number of kernels that does not grow with the sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from surefit.kernels.transfer import to_device


def segment_sums(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """Map [tokens] to [sequences]. This pads and sums, since `index_add` on a GPU adds in an order that varies."""
    width = max(lengths)
    slots = (torch.arange(width) < torch.tensor(lengths)[:, None]).flatten().nonzero()[:, 0]
    padded = values.new_zeros(len(lengths) * width).index_copy(0, to_device(slots, values.device), values)
    return padded.view(len(lengths), width).sum(1)
