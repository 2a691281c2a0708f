"""Cuts a step into micro-batches. The cut changes speed and memory, never the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, TypeVar

import numpy as np

from surefit.data.examples import Example

MOST_PADDING = 0.2


class Sequences(Protocol):
    """An example, a pair or a rollout."""

    @property
    def tokens(self) -> int: ...

    @property
    def sequences(self) -> tuple[Example, ...]: ...


Item = TypeVar("Item", bound=Sequences)


def sequences_of(items: Sequence[Sequences]) -> list[Example]:
    return [sequence for item in items for sequence in item.sequences]


def common_starts(sequences: Sequence[Example]) -> list[tuple[int, int]]:
    """An order in which like beginnings are neighbours: each one's index, and the tokens it shares with the last.

    Only those of one row share. Attention has to reach over all that lies between a beginning and its sequel.
    """
    order = sorted(range(len(sequences)), key=lambda at: (sequences[at].place, sequences[at].input_ids.tobytes()))
    counts = [0]
    for one, other in pairwise(sequences[at] for at in order):
        length = min(len(one.input_ids), len(other.input_ids)) if one.place == other.place else 0
        counts.append(int(np.cumprod(one.input_ids[:length] == other.input_ids[:length]).sum()))
    return list(zip(order, counts, strict=True))


@dataclass
class Budget:
    tokens: int  # lowered if the device runs out of memory
    packed: bool
    virtual_tokens: int = 0
    cached: float = 1.0  # how many tokens' keys and values fit in the memory that one token takes in training
    shares: bool = False  # tokens that sequences begin with alike are computed once

    def cut(self, examples: Sequence[Item]) -> list[list[Item]]:
        """An example is never split: one that is over the budget goes alone."""
        longest_first = sorted(examples, key=lambda example: -example.tokens)
        return self._end_to_end(longest_first) if self.packed else self._side_by_side(longest_first)

    def _end_to_end(self, examples: list[Item]) -> list[list[Item]]:
        """As few as first-fit needs, filled evenly: matrix products are slow on a small remainder."""
        bundles = self._bundles(examples)
        sizes = list(map(self._size, bundles))
        fewest = -(-sum(min(size, self.tokens) for size in sizes) // self.tokens)
        batches: list[list[Item]] = [[] for _ in range(fewest)]
        loads = [0] * fewest
        for bundle, size in zip(bundles, sizes, strict=True):
            lightest = loads.index(min(loads))
            if loads[lightest] and loads[lightest] + size > self.tokens:
                lightest = len(loads)
                batches.append([])
                loads.append(0)
            batches[lightest] += bundle
            loads[lightest] += size
        return [batch for batch in batches if batch]

    def _bundles(self, examples: list[Item]) -> list[list[Item]]:
        """Answers to one prompt stay together, as far as they fit."""
        if not self.shares:
            return [[example] for example in examples]
        by_row: dict[object, list[list[Item]]] = {}
        for example in examples:
            own = by_row.setdefault(example.sequences[0].place, [])
            if own and self._size([*own[-1], example]) <= self.tokens:
                own[-1].append(example)
            else:
                own.append([example])
        return sorted((bundle for own in by_row.values() for bundle in own), key=self._size, reverse=True)

    def _size(self, bundle: list[Item]) -> int:
        sequences = sequences_of(bundle)
        whole = sum(example.tokens for example in bundle) + self.virtual_tokens * len(sequences)
        return whole - sum(count for _, count in common_starts(sequences)) if self.shares else whole

    def _side_by_side(self, examples: list[Item]) -> list[list[Item]]:
        batches: list[list[Item]] = []
        for example in examples:
            if batches and self._fits(sequences_of([*batches[-1], example])):
                batches[-1].append(example)
            else:
                batches.append([example])
        return batches

    def _fits(self, batch: list[Example]) -> bool:
        width = max(len(example.input_ids) for example in batch) + self.virtual_tokens
        width += max(len(example.labels) for example in batch) if batch[0].encoder_decoder else 0
        real = sum(example.tokens + self.virtual_tokens for example in batch)
        return width * len(batch) <= min(self.tokens, real / (1 - MOST_PADDING))
