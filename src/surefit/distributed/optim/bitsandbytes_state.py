"""Moves bitsandbytes' moments between layouts. Their 8-bit blocks depend on the sharding, so they are saved as fp32."""

from typing import Any

import torch
from torch import Tensor

from surefit.distributed.optim.chunked import BLOCK, blocks_in, pieces

MOMENTS = ("exp_avg", "exp_avg_sq")  # bitsandbytes numbers them 1 and 2


def moments_of(entries: dict[str, Any]) -> dict[str, Tensor]:
    """Return the moments in fp32 on the host. bitsandbytes keeps those of a small tensor in fp32 anyway."""
    moments = {}
    for number, key in enumerate(MOMENTS, 1):
        moment = entries[f"state{number}"].view(-1)
        if moment.dtype == torch.uint8:
            moment = _dequantize(moment, entries[f"absmax{number}"], entries[f"qmap{number}"])
        moments[key] = moment.cpu()
    return moments


def _dequantize(codes: Tensor, scales: Tensor, table: Tensor) -> Tensor:
    """To torch, paged codes are a tensor on the CPU, while their scales are on the GPU."""
    from bitsandbytes.functional import dequantize_blockwise

    moment = torch.empty(len(codes), dtype=torch.float32, device="cpu")
    for piece in pieces(len(codes)):
        on_device = codes[piece].to(scales.device)
        moment[piece] = dequantize_blockwise(
            on_device, absmax=scales[blocks_in(piece)], code=table, blocksize=BLOCK
        ).cpu()
    return moment


def read_moment(saved: dict[str, Any], key: str, start: int, stop: int) -> Tensor:
    """Read part of one weight's saved state, and dequantize it if it was saved in 8 bits."""
    if key in saved:
        return saved[key].read(start, stop)
    number = MOMENTS.index(key) + 1
    codes = saved[f"state{number}"].read(start, stop)
    if codes.dtype != torch.uint8:
        return codes
    scales = saved[f"absmax{number}"].whole()[torch.arange(start, stop) // BLOCK]
    return saved[f"qmap{number}"].whole()[codes.int()] * scales


def set_moments(optimizer: Any, tensor: Tensor, entries: dict[str, Any]) -> None:
    from bitsandbytes.functional import quantize_blockwise

    state = optimizer.new_state(tensor)
    state["step"] = entries["step"]
    for number, key in enumerate(MOMENTS, 1):
        stored = state[f"state{number}"].view(-1)
        for piece in pieces(len(stored)):
            moment = entries[key].view(-1)[piece]
            if stored.dtype == torch.uint8:
                moment, blocks = quantize_blockwise(moment, state[f"qmap{number}"], blocksize=BLOCK)
                state[f"absmax{number}"][blocks_in(piece)] = blocks.absmax
            stored[piece].copy_(moment)


def set_paged(optimizer: Any, tensor: Tensor, entries: dict[str, Any]) -> None:
    """Copy the moments into memory that the optimizer allocates, since only that can be paged out."""
    state = optimizer.new_state(tensor)
    state |= entries | {key: state[key].copy_(entries[key]) for key in ("state1", "state2")}
