"""Steps a library's optimizer on one piece of one tensor at a time, in fp32.

Weights and moments that are held in bf16 then need no second copy. And bitsandbytes' CUDA kernels, which count
elements in an int32 and end the process if there are none, get neither a whole ZeRO partition nor an empty shard.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surefit.config import OptimizerConfig
from surefit.kernels.stochastic_round import round_into, rounding_noise

BLOCK = 256  # elements that share one scale in bitsandbytes' 8-bit moments
PIECE_ELEMENTS = BLOCK << 17
PER_ELEMENT = ("exp_avg", "exp_avg_sq", "momentum_buffer", "state1", "state2")
PER_BLOCK = ("absmax1", "absmax2")


def pieces(elements: int) -> list[slice]:
    return [slice(start, min(elements, start + PIECE_ELEMENTS)) for start in range(0, elements, PIECE_ELEMENTS)]


def blocks_in(piece: slice) -> slice:
    return slice(piece.start // BLOCK, -(-piece.stop // BLOCK))


class ChunkedOptimizer(Optimizer):
    """Each tensor's state is kept whole, under the `inner` optimizer's keys, so either can load a checkpoint."""

    def __init__(self, inner: Any, config: OptimizerConfig) -> None:
        super().__init__(inner.param_groups, inner.defaults)
        self._inner = inner
        self._config = config
        self._paged: dict[Tensor, dict[str, Any]] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for tensor in group["params"]:
                if tensor.grad is not None and tensor.numel():
                    self._step_tensor(group, tensor.detach(), tensor.grad, self.state[tensor] or self.new_state(tensor))
        self._inner.param_groups, self._inner.state = [], defaultdict(dict)

    def new_state(self, tensor: Tensor) -> dict[str, Any]:
        """Give the tensor the state that it has before its first update, and return that."""
        state: dict[str, Any] = {}
        if self._config.uses_bitsandbytes:
            state = self._new_bitsandbytes_state(tensor)
        elif self._config.name == "adamw":
            state = {key: torch.zeros_like(tensor) for key in ("exp_avg", "exp_avg_sq")}
            state["step"] = tensor.new_zeros((), dtype=torch.float32)
        elif self._config.momentum:
            state = {"momentum_buffer": torch.zeros_like(tensor)}
        self.state[tensor] = state
        return state

    def _new_bitsandbytes_state(self, tensor: Tensor) -> dict[str, Any]:
        """bitsandbytes 0.51 never frees paged memory, so a tensor's is used again after a checkpoint is loaded."""
        if kept := self._paged.get(tensor):
            return kept | {key: kept[key].zero_() for key in kept.keys() & {*PER_ELEMENT, *PER_BLOCK}}
        self._inner.init_state(self._set_inner_tensor(self.defaults, tensor, {}), tensor, 0, 0)
        state = self._inner.state.pop(tensor)
        if self._config.paged:
            self._paged[tensor] = dict(state)
        return state

    def _step_tensor(self, group: dict[str, Any], weight: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        if self._config.name == "adafactor":  # It needs whole rows and columns, and its state is small.
            self._step_piece(group, weight, grad, state)
            return
        weight, grad, stepped = weight.view(-1), grad.reshape(-1), state
        for piece in pieces(len(weight)):
            stepped = {key: _slice_state(key, value, piece) for key, value in state.items()}
            self._step_piece(group, weight[piece], grad[piece], stepped)
        if "step" in state:
            state["step"] = stepped["step"]

    def _step_piece(self, group: dict[str, Any], weight: Tensor, grad: Tensor, state: dict[str, Any]) -> None:
        in_bf16 = {key: state[key] for key in PER_ELEMENT if key in state and state[key].dtype == torch.bfloat16}
        state |= {key: value.float() for key, value in in_bf16.items()}
        fp32 = weight.float()
        fp32.grad = grad.float()
        group = self._set_inner_tensor(group, fp32, state)
        if self._config.uses_bitsandbytes and not self._config.paged:
            self._inner.update_step(group, fp32, 0, 0)  # its `step` would wait for the GPU after every tensor
        else:
            self._inner.step()
        fp32.grad = None
        if weight.dtype == torch.bfloat16:
            noise = rounding_noise(fp32)
            round_into(weight, fp32, noise)
            for key, value in in_bf16.items():  # a second moment that decays by 0.1% would otherwise never fall
                round_into(value, state[key], noise)

    def _set_inner_tensor(self, group: dict[str, Any], tensor: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """Make this the inner optimizer's only tensor, and return its group."""
        self._inner.param_groups = [group | {"params": [tensor]}]
        self._inner.state = defaultdict(dict, {tensor: state})
        return self._inner.param_groups[0]


def _slice_state(key: str, value: Any, piece: slice) -> Any:
    if key in PER_ELEMENT:
        part = value.view(-1)[piece]
        vars(part).update(vars(value))  # bitsandbytes knows paged memory by attributes, which a view lacks
        return part
    if key in PER_BLOCK:
        return value[blocks_in(piece)]
    return value.clone() if key == "step" and isinstance(value, Tensor) else value  # torch counts in place
