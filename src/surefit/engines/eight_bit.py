"""Moves bitsandbytes' moments between layouts. Their blocks follow how weights are cut, so they travel as fp32."""

from typing import Any

import torch
from torch import Tensor

BLOCK = 256
MOMENTS = ("exp_avg", "exp_avg_sq")  # bitsandbytes numbers them 1 and 2


def moments_of(entries: dict[str, Any]) -> dict[str, Tensor]:
    """On the host. bitsandbytes keeps those of a small tensor in fp32 anyway."""
    from bitsandbytes.functional import dequantize_blockwise

    moments = {}
    for number, key in enumerate(MOMENTS, 1):
        moment = entries[f"state{number}"].view(-1)
        if moment.dtype == torch.uint8:
            scales, table = entries[f"absmax{number}"], entries[f"qmap{number}"]
            moment = dequantize_blockwise(moment, absmax=scales, code=table, blocksize=BLOCK)
        moments[key] = moment.cpu()
    return moments


def read_moment(saved: dict[str, Any], key: str, start: int, stop: int) -> Tensor:
    """Part of one weight's state, whether it was saved as it is or in 8 bits."""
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

    state = _new_state(optimizer, tensor)
    state["step"] = entries["step"]
    for number, key in enumerate(MOMENTS, 1):
        moment = entries[key]
        if state[f"state{number}"].dtype == torch.uint8:
            moment, blocks = quantize_blockwise(moment, state[f"qmap{number}"], blocksize=BLOCK)
            state[f"absmax{number}"].copy_(blocks.absmax)
        state[f"state{number}"].copy_(moment.view_as(tensor))


def set_paged(optimizer: Any, tensor: Tensor, entries: dict[str, Any]) -> None:
    """The moments go into memory that the optimizer allocates, since only that can be paged out."""
    state = _new_state(optimizer, tensor)
    state |= entries | {key: state[key].copy_(entries[key]) for key in ("state1", "state2")}


def _new_state(optimizer: Any, tensor: Tensor) -> dict[str, Any]:
    maker = type(optimizer)([tensor])  # ZeRO-3 keeps the real one's groups empty between steps
    maker.init_state(maker.param_groups[0], tensor, 0, 0)
    optimizer.state[tensor] = maker.state[tensor]
    return maker.state[tensor]
