"""Where sequences lie in a packed row, and which of its tokens see which."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

TILE = 128  # queries; more would waste scores above the diagonal, and fewer would waste calls
ALIGNMENT = 16  # SDPA copies a mask whose rows are not a multiple of this

Plan = TypeVar("Plan")


def rounded_width(tokens: int, multiple: int = ALIGNMENT) -> int:
    return -(-int(tokens) // multiple) * multiple


@dataclass(frozen=True)
class Pattern:
    causal: bool
    scale: float | None = None
    window: int | None = None  # a query sees this many keys, its own included
    dropout: float = 0.0
    softcap: float | None = None


class Tile(NamedTuple):
    queries: slice
    keys: slice  # all that any of those queries sees
    mask: Tensor  # [queries, the last of those keys], to be added to the scores


@dataclass(frozen=True)
class Lengths:
    """With `shared`, each sequence begins with that many tokens of the one before, and only its rest is in the row."""

    each: tuple[int, ...]
    device: torch.device
    shared: tuple[int, ...] = ()
    _plans: dict[object, Any] = field(default_factory=dict, compare=False)

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Of each sequence's own tokens."""
        return list(pairwise([0, *accumulate(length - taken for length, taken in self._taken)]))

    @cached_property
    def asking(self) -> list[int]:
        """The sequences that have tokens of their own. One that repeats the one before it has none."""
        return [at for at, (start, stop) in enumerate(self.spans) if stop > start]

    @property
    def reach(self) -> int:
        """How many positions a tile or a bin can span, and so how many a relative position bias must cover."""
        longest = max(self.each)
        return max(longest, min(sum(self.each), TILE)) if self.device.type == "cpu" else rounded_width(longest)

    @cached_property
    def rows(self) -> list[Tensor]:
        """For each sequence, where in the row its tokens are."""
        rows = [torch.arange(0)]
        for (_, taken), span in zip(self._taken, self.spans, strict=True):
            rows.append(torch.cat([rows[-1][:taken], torch.arange(*span)]))
        return rows[1:]

    @cached_property
    def places(self) -> Tensor:
        """Each token's place in its sequence."""
        return torch.cat([torch.arange(taken, length) for length, taken in self._taken])

    def tiles(self, keys: "Lengths", pattern: Pattern, dtype: torch.dtype) -> list[Tile]:
        """For these as the queries."""
        asked = "tiles", keys.each, pattern.causal, pattern.window, dtype
        return self.planned(asked, lambda: [self._tile(piece, keys, pattern, dtype) for piece in self._pieces()])

    def planned(self, asked: object, make: Callable[[], Plan]) -> Plan:
        """Make a plan once for the micro-batch, since every layer asks for the same."""
        if asked not in self._plans:
            self._plans[asked] = make()
        return self._plans[asked]

    @property
    def _taken(self) -> list[tuple[int, int]]:
        return list(zip(self.each, self.shared or [0] * len(self.each), strict=True))

    def _pieces(self) -> list[list[tuple[int, int, int]]]:
        """For each tile, runs of queries as (sequence, start, stop). Short sequences go together."""
        tiles: list[list[tuple[int, int, int]]] = []
        room = 0
        for sequence, (start, stop) in enumerate(self.spans):
            if stop - start > max(room, 0):
                count = -(-(stop - start) // TILE)
                cuts = [start + (stop - start) * part // count for part in range(count + 1)]
                tiles += [[(sequence, *cut)] for cut in pairwise(cuts)]
                room = TILE - (stop - start)
            elif stop > start:
                tiles[-1].append((sequence, start, stop))
                room -= stop - start
        return tiles

    def _tile(self, runs: list[tuple[int, int, int]], keys: "Lengths", pattern: Pattern, dtype: torch.dtype) -> Tile:
        queries, sight = slice(runs[0][1], runs[-1][2]), []
        for sequence, start, stop in runs:
            seen = torch.zeros(stop - start, keys.spans[-1][1], dtype=torch.bool)
            behind = self.places[start:stop, None] - torch.arange(keys.each[sequence])
            in_sight = (behind >= 0) & (behind < (pattern.window or keys.each[sequence]))
            seen[:, keys.rows[sequence]] = in_sight | (not pattern.causal)
            sight.append(seen)
        visible = torch.cat(sight)
        used = visible.any(0).nonzero()[:, 0]
        first, end = int(used[0]), int(used[-1]) + 1
        open_to_all = int(visible[:, first:end].all(0).cumprod(0).sum())
        hidden = ~visible[:, first + open_to_all : end]
        return Tile(queries, slice(first, end), torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))
