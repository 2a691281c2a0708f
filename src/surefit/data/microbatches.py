"""Cuts a step into micro-batches. The cut changes speed and memory, never the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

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


@dataclass
class Budget:
    tokens: int  # lowered if the device runs out of memory
    packed: bool
    virtual_tokens: int = 0
    cached: float = 1.0  # how many tokens' keys and values fit in the memory that one token takes in training

    def cut(self, examples: Sequence[Item]) -> list[list[Item]]:
        """An example is never split: one that is over the budget goes alone."""
        longest_first = sorted(examples, key=lambda example: -example.tokens)
        return self._end_to_end(longest_first) if self.packed else self._side_by_side(longest_first)

    def _end_to_end(self, examples: list[Item]) -> list[list[Item]]:
        """As few as first-fit needs, filled evenly: matrix products are slow on a small remainder."""
        sizes = [example.tokens + self.virtual_tokens * len(example.sequences) for example in examples]
        fewest = -(-sum(min(size, self.tokens) for size in sizes) // self.tokens)
        batches: list[list[Item]] = [[] for _ in range(fewest)]
        loads = [0] * fewest
        for example, size in zip(examples, sizes, strict=True):
            lightest = loads.index(min(loads))
            if loads[lightest] and loads[lightest] + size > self.tokens:
                lightest = len(loads)
                batches.append([])
                loads.append(0)
            batches[lightest].append(example)
            loads[lightest] += size
        return [batch for batch in batches if batch]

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
