"""Adafactor (Shazeer and Stern, 2018) on weights that are sharded by rows."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

# As in transformers' Adafactor, which one process uses. The two keep their state under the same names.
DECAY_RATE = -0.8
EPSILON = 1e-30


class ShardedAdafactor(Optimizer):
    """The factors are small, so every rank keeps them whole."""

    def __init__(
        self, groups: list[dict[str, Any]], places: dict[Tensor, tuple[tuple[int, ...], int]], ranks: Any
    ) -> None:
        """`places` gives each shard's whole shape and its first row."""
        super().__init__(groups, {})
        self._places = places
        self._ranks = ranks

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for shard in group["params"]:
                if shard.grad is not None:
                    update = self._update(shard.grad, self.state[shard], *self._places[shard])
                    shard.mul_(1 - group["weight_decay"] * group["lr"]).sub_(update, alpha=group["lr"])

    def _update(self, grad: Tensor, state: dict[str, Any], shape: tuple[int, ...], first: int) -> Tensor:
        own, squares = slice(first, first + len(grad)), grad.square().add_(EPSILON)
        state["step"] = state.get("step", 0) + 1

        def running_mean(key: str, whole_shape: tuple[int, ...], part: Tensor, where: slice) -> Tensor:
            now = part.new_zeros(whole_shape)
            now[where] = part
            dist.all_reduce(now, group=self._ranks)
            return state.setdefault(key, torch.zeros_like(now)).lerp_(now, state["step"] ** DECAY_RATE)

        if len(shape) == 1:
            update = grad * running_mean("exp_avg_sq", shape, squares, own)[own].rsqrt()
        else:
            # A matrix's columns cross the ranks; those of a stack of matrices do not.
            across = slice(None) if len(shape) == 2 else own
            rows = running_mean("exp_avg_sq_row", shape[:-1], squares.mean(-1), own)
            columns = running_mean("exp_avg_sq_col", shape[:-2] + shape[-1:], squares.sum(-2) / shape[-2], across)
            update = grad * (rows / rows.mean(-1, keepdim=True))[own, ..., None].rsqrt()
            update *= columns[across].unsqueeze(-2).rsqrt()
        total = update.square().sum()
        dist.all_reduce(total, group=self._ranks)
        return update.div_((total / math.prod(shape)).sqrt_().clamp_(min=1.0))
