"""Samples the trained weights, to measure how far they have moved."""

from collections.abc import Iterable

import torch
from torch import Tensor

from surefit.distributed.engines.base import Learner

SAMPLED_WEIGHTS = 1 << 20
NOT_EXPORTED = "value_head."


class WeightSample:
    """Holds evenly spaced values from this rank's shard of each tensor."""

    def __init__(self, learners: Iterable[Learner]) -> None:
        parts = [
            span.within(shard.tensor)
            for learner in learners
            for shard in learner.shards()
            for span in shard.spans
            if not span.name.startswith(NOT_EXPORTED)
        ]
        stride = sum(map(len, parts)) // SAMPLED_WEIGHTS | 1  # An odd stride reaches every column.
        parts = [part[::stride] for part in parts]
        self._values = torch.cat(parts).float() if parts else torch.empty(0)
        self._epsilon = max((torch.finfo(part.dtype).eps for part in parts), default=0.0)
        self._sizes = torch.tensor(list(map(len, parts)), dtype=torch.int64)

    def change_since(self, earlier: "WeightSample", decays: int) -> float:
        """Return the largest change that this many updates of weight decay, with their rounding, do not explain."""
        change = (self._values - earlier._values).abs()
        if decays:
            now, then = self._values.cpu().double(), earlier._values.cpu().double()
            rounding = then.abs() * self._epsilon * (1 + decays)
            change = ((now - then * self._shrinkage(now, then)).abs() - rounding).clamp_min(0)
        return float(change.max()) if len(change) else 0.0

    def _shrinkage(self, now: Tensor, then: Tensor) -> Tensor:
        """Fit the factor by which decay has scaled each tensor. A resumed run has no record of the rates to use."""
        owners = torch.repeat_interleave(self._sizes)
        products, squares = (torch.bincount(owners, each) for each in (now * then, then * then))
        return (products / squares).nan_to_num(1.0).clamp(max=1)[owners]
