"""Balances a step's items over the ranks. Every rank works out the whole assignment, so none is told its part."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar


class HasTokens(Protocol):
    @property
    def tokens(self) -> int: ...


Item = TypeVar("Item", bound=HasTokens)
Cut = Callable[[Sequence[Item]], list[list[Item]]]  # from one rank's items to its micro-batches


class MicroBatch(NamedTuple, Generic[Item]):
    items: list[Item]
    counts: bool = True  # a filler does not count: it only keeps its rank in step with the others


def balance(items: Sequence[Item], cut: Cut[Item], ranks: int, in_lockstep: bool) -> list[list[MicroBatch[Item]]]:
    """Give each rank about as many tokens, in at least one micro-batch. In lockstep, all get equally many of those."""
    assignment = [cut(share) if share else [] for share in _even_shares(items, ranks)]
    rounds = max(map(len, assignment)) if in_lockstep else 1
    filler = MicroBatch([min(items, key=lambda item: item.tokens)], counts=False)
    for batches in assignment:
        # Every round lasts as long as its slowest rank, so half a micro-batch is better than a filler.
        while len(batches) < rounds and (splittable := [at for at, batch in enumerate(batches) if len(batch) > 1]):
            largest = batches.pop(max(splittable, key=lambda at: sum(item.tokens for item in batches[at])))
            batches += _even_shares(largest, 2)
    return [[*map(MicroBatch, batches), *[filler] * (rounds - len(batches))] for batches in assignment]


def _even_shares(items: Sequence[Item], count: int) -> list[list[Item]]:
    shares: list[list[Item]] = [[] for _ in range(count)]
    loads = [0] * count
    for item in sorted(items, key=lambda item: -item.tokens):
        lightest = loads.index(min(loads))
        shares[lightest].append(item)
        loads[lightest] += item.tokens
    return shares
