"""Copies between the host and the device that wait as seldom as they can."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU would wait until it has done all that was queued, and leave it idle afterwards."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_host(tensors: Sequence[Tensor]) -> list[Any]:
    """Return each tensor as `tolist` would, with one wait for the device. They may be widened to one type."""
    there = [tensor.detach().flatten() for tensor in tensors if not tensor.is_cpu]
    parts = iter(torch.cat(there).cpu().split(list(map(len, there))) if there else ())
    return [(tensor if tensor.is_cpu else next(parts).view(tensor.shape)).tolist() for tensor in tensors]
