"""Work that has a result for each item and no gradient: every rank does its part, and all get the whole."""

import gc
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from torch import Tensor

from surefit.core.diagnoses import describe
from surefit.distributed.interface import Announcing, Cut, Item, Site
from surefit.distributed.load_balance import MicroBatch, balance
from surefit.kernels.transfer import to_host
from surefit.models.out_of_memory import is_out_of_memory

Result = TypeVar("Result")
Hands = list[list[MicroBatch[Any]]]


def parallel_map(
    site: Site, items: Sequence[Item], cut: Cut[Item], function: Callable[[list[Item]], list[Any]], in_lockstep: bool
) -> list[Any]:
    """Results travel as JSON, and tensors are read as lists once the pass is over.

    `in_lockstep` is for a function that is itself a collective.
    """
    if not items:
        return []

    def play(hand: list[MicroBatch[Item]]) -> list[Any]:
        found = [(function(batch), counts) for batch, counts in hand if counts or in_lockstep]
        own = [result for results, counts in found if counts for result in results]
        read = iter(to_host([result for result in own if isinstance(result, Tensor)]))
        return [next(read) if isinstance(result, Tensor) else result for result in own]

    hands, own = within_memory(site, lambda: balance(items, cut, site.world.size, in_lockstep), play, lambda: None)
    results = (result for theirs in site.world.gather("the results of a pass", own) for result in theirs)
    dealt = (id(item) for hand in hands for batch, counts in hand if counts for item in batch)
    found = dict(zip(dealt, results, strict=True))
    return [found[id(item)] for item in items]


def within_memory(
    site: Site, dealt: Callable[[], Hands], play: Callable[[list[MicroBatch[Any]]], Result], reset: Callable[[], None]
) -> tuple[Hands, Result]:
    """Plays this rank's hand. If memory runs out, the work is cut smaller and dealt again."""
    while True:
        hands = dealt()
        # By the largest micro-batch of any rank, all come to one remedy.
        batches = [batch.items for hand in hands for batch in hand]
        largest = max(batches, key=lambda items: sum(item.tokens for item in items))
        try:
            with site.relieve.announced(largest) if isinstance(site.relieve, Announcing) else nullcontext():
                return hands, play(hands[site.world.rank])
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            saw = describe(error)
        site.relieve(largest, saw)  # out here, the traceback no longer holds the activations
        reset()
        gc.collect()
