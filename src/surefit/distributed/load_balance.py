"""Deals a step's items to the ranks. Every rank works out the whole deal, so none has to be told its part."""

from collections.abc import Sequence
from typing import Generic, NamedTuple

from surefit.distributed.interface import Cut, Item


class MicroBatch(NamedTuple, Generic[Item]):
    items: list[Item]
    counts: bool = True  # a filler does not: it only keeps its rank in step with the others


def balance(items: Sequence[Item], cut: Cut[Item], ranks: int, in_lockstep: bool) -> list[list[MicroBatch[Item]]]:
    """Each rank gets about as many tokens, and at least one micro-batch; in lockstep, all get equally many."""
    hands = [cut(share) if share else [] for share in _shares(items, ranks)]
    rounds = max(map(len, hands)) if in_lockstep else 1
    filler = MicroBatch([min(items, key=lambda item: item.tokens)], counts=False)
    for hand in hands:
        # Every round lasts as long as its slowest rank, so half a micro-batch is better than a filler.
        while len(hand) < rounds and (splittable := [at for at, batch in enumerate(hand) if len(batch) > 1]):
            largest = hand.pop(max(splittable, key=lambda at: sum(item.tokens for item in hand[at])))
            hand += _shares(largest, 2)
    return [[MicroBatch(batch) for batch in hand] + [filler] * (rounds - len(hand)) for hand in hands]


def _shares(items: Sequence[Item], count: int) -> list[list[Item]]:
    shares: list[list[Item]] = [[] for _ in range(count)]
    loads = [0] * count
    for item in sorted(items, key=lambda item: -item.tokens):
        lightest = loads.index(min(loads))
        shares[lightest].append(item)
        loads[lightest] += item.tokens
    return shares
