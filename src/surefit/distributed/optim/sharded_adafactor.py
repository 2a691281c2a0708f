"""Implements Adafactor (Shazeer and Stern, 2018) for weights that are sharded by rows."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

# These match transformers' Adafactor, which one process uses. The two keep their state under the same names.
DECAY_RATE = -0.8
EPSILON = 1e-30

Placement = tuple[tuple[int, ...], int]  # the whole weight's shape, and the shard's first row


class ShardedAdafactor(Optimizer):
    """The factors are small, so every rank keeps them whole."""

    def __init__(self, groups: list[dict[str, Any]], placements: dict[Tensor, Placement], process_group: Any) -> None:
        super().__init__(groups, {})
        self._placements = placements
        self._process_group = process_group

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for shard in group["params"]:
                if shard.grad is not None:
                    update = self._update(shard.grad, self.state[shard], *self._placements[shard])
                    shard.mul_(1 - group["weight_decay"] * group["lr"]).sub_(update, alpha=group["lr"])

    def _update(self, grad: Tensor, state: dict[str, Any], shape: tuple[int, ...], first_row: int) -> Tensor:
        local_rows, squares = slice(first_row, first_row + len(grad)), grad.square().add_(EPSILON)
        state["step"] = state.get("step", 0) + 1

        def running_mean(key: str, whole_shape: tuple[int, ...], part: Tensor, where: slice) -> Tensor:
            now = part.new_zeros(whole_shape)
            now[where] = part
            dist.all_reduce(now, group=self._process_group)
            return state.setdefault(key, torch.zeros_like(now)).lerp_(now, state["step"] ** DECAY_RATE)

        if len(shape) == 1:
            update = grad * running_mean("exp_avg_sq", shape, squares, local_rows)[local_rows].rsqrt()
        else:
            # A matrix's columns cross the ranks; those of a stack of matrices do not.
            across = slice(None) if len(shape) == 2 else local_rows
            rows = running_mean("exp_avg_sq_row", shape[:-1], squares.mean(-1), local_rows)
            columns = running_mean("exp_avg_sq_col", shape[:-2] + shape[-1:], squares.sum(-2) / shape[-2], across)
            update = grad * (rows / rows.mean(-1, keepdim=True))[local_rows, ..., None].rsqrt()
            update *= columns[across].unsqueeze(-2).rsqrt()
        total = update.square().sum()
        dist.all_reduce(total, group=self._process_group)
        return update.div_((total / math.prod(shape)).sqrt_().clamp_(min=1.0))
