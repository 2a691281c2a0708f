"""Matrix products, as the other kernels need them."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def times_transposed(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(inputs, weight, bias)
