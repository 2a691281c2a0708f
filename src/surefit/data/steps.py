"""Decides which examples make up step n. The answer follows from the seed and n alone."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from surefit.config import TrainConfig
from surefit.data.cache import TokenTable
from surefit.data.examples import Example

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class TokenCounts:
    """This says how many tokens a run's steps hold. For a stream it is estimated from the first examples."""

    longest: Example
    step_tokens: int  # an upper bound for one step
    tokens: int  # the total of the run


class Steps(Protocol):
    total: int
    per_epoch: int  # the steps in the first epoch; a stream's whole run counts as one epoch

    def examples(self, step: int) -> list[Example]:
        """Return the examples of this step. Steps are numbered from 1."""

    def digest(self, step: int) -> str:
        """Return a hash that differs between two runs if their data up to this step does."""

    def token_counts(self) -> TokenCounts: ...


@dataclass(frozen=True)
class Subset:
    """This selects some or all of a table's examples by position."""

    table: TokenTable
    positions: Positions
    weight: float | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[Example]:
        return (self.table[position] for position in self.positions)

    def sample(self, count: int) -> list[Example]:
        """Return up to `count` examples in order: the first three, and the rest at random to avoid any pattern."""
        keys = random_keys(len(self), 0)
        keys[:3] = 0
        return [self.table[position] for position in self.positions[np.sort(np.argsort(keys)[:count])]]

    def digest(self) -> str:
        return hashlib.sha256(self.table.digest.encode() + self.positions.tobytes()).hexdigest()


def digest_of(subsets: Sequence[Subset]) -> str:
    return hashlib.sha256("".join(subset.digest() for subset in subsets).encode()).hexdigest()


class TableSteps:
    """Cuts cached tables into steps. An epoch has as many examples as the tables hold; its last step may be short."""

    def __init__(self, subsets: Sequence[Subset], train: TrainConfig, shuffle: bool) -> None:
        self._subsets = subsets
        self._train = train
        self._shuffle = shuffle
        self._offsets = np.cumsum([0, *map(len, subsets)])
        self._tokens = np.concatenate([subset.table.tokens[subset.positions] for subset in subsets])
        self._steps_before = [0]  # the steps before each epoch, as far as they have been computed
        self._cached_epoch: tuple[int, Positions, Positions] | None = None
        self.per_epoch = self._steps_before_epoch(1)
        if train.steps:
            self.total = train.steps
        else:
            whole, share = divmod(train.epochs or 1, 1)
            start, end = self._steps_before_epoch(int(whole)), self._steps_before_epoch(int(whole) + 1)
            self.total = max(1, start + math.ceil(round(share * (end - start), 6)))

    def examples(self, step: int) -> list[Example]:
        while self._steps_before[-1] < step:
            self._steps_before_epoch(len(self._steps_before))
        epoch = int(np.searchsorted(self._steps_before, step)) - 1
        order, cuts = self._epoch(epoch)
        within = step - 1 - self._steps_before[epoch]
        return self._examples_at(order[cuts[within] : cuts[within + 1]])

    def token_counts(self) -> TokenCounts:
        order, cuts = self._epoch(0)
        if self.total < len(cuts):
            used = order[: cuts[self.total]]
            sums = np.add.reduceat(self._tokens[used], cuts[: self.total])
            most, tokens = sums.max(), sums.sum()
        else:  # a later epoch may bring the longest examples together
            used, size = np.arange(len(self._tokens)), self._train.batch_size
            budget = self._train.batch_tokens
            most = np.sort(self._tokens)[-size:].sum() if size else self._tokens.sum().clip(max=budget)
            tokens = self._tokens[order].sum() * self.total // (len(cuts) - 1)
        (longest,) = self._examples_at(used[[self._tokens[used].argmax()]])
        return TokenCounts(longest, max(int(most), longest.tokens), int(tokens))

    def _examples_at(self, chosen: Positions) -> list[Example]:
        owners = np.searchsorted(self._offsets, chosen, side="right") - 1
        return [
            self._subsets[owner].table[self._subsets[owner].positions[number - self._offsets[owner]]]
            for owner, number in zip(owners, chosen, strict=True)
        ]

    def digest(self, step: int) -> str:
        return digest_of(self._subsets)

    def _steps_before_epoch(self, epoch: int) -> int:
        """Return how many steps come before this epoch."""
        while len(self._steps_before) <= epoch:
            if self._train.batch_size:
                steps = math.ceil(len(self._tokens) / self._train.batch_size)
            else:
                steps = len(self._epoch(len(self._steps_before) - 1)[1]) - 1
            self._steps_before.append(self._steps_before[-1] + steps)
        return self._steps_before[epoch]

    def _epoch(self, epoch: int) -> tuple[Positions, Positions]:
        """Return the order of the epoch's examples, and the boundaries of its steps in that order."""
        if self._cached_epoch is None or self._cached_epoch[0] != epoch:
            order = self._mixed(epoch) if self._subsets[0].weight else self._order(len(self._tokens), epoch)
            self._cached_epoch = epoch, order, np.array([*self._starts(order), len(order)])
        return self._cached_epoch[1:]

    def _starts(self, order: Positions) -> Iterator[int]:
        start, running = 0, np.concatenate([[0], np.cumsum(self._tokens[order])])
        while start < len(order):
            yield start
            if self._train.batch_tokens:
                fits = int(np.searchsorted(running, running[start] + self._train.batch_tokens, side="right")) - 1
                start = max(fits, start + 1)
            else:
                start += self._train.batch_size or 1

    def _order(self, size: int, *spawn_key: int) -> Positions:
        if not self._shuffle:
            return np.arange(size)
        return np.argsort(random_keys(size, self._train.seed, *spawn_key), kind="stable")

    def _mixed(self, epoch: int) -> Positions:
        """Each source gives its share, spread evenly, and goes through all its examples before it repeats one."""
        weights = np.array([subset.weight for subset in self._subsets], float)
        numbers, times = [], []
        bounds = [_shares(weights, len(self._tokens) * n) for n in (epoch, epoch + 1)]
        for index, (subset, first, last) in enumerate(zip(self._subsets, *bounds, strict=True)):
            rounds = range(first // len(subset), last // len(subset) + 1)
            drawn = np.concatenate([self._order(len(subset), index + 1, n) for n in rounds])
            numbers.append(self._offsets[index] + drawn[first % len(subset) :][: last - first])
            times.append((np.arange(first, last) + 0.5) / weights[index])
        return np.concatenate(numbers)[np.argsort(np.concatenate(times), kind="stable")]


def _shares(weights: NDArray[np.float64], count: int) -> list[int]:
    """Count each source's share of the first `count` draws, if its k-th draw is due at time (k + 1/2) / weight."""
    taken = np.maximum(np.floor(weights / weights.sum() * (count - len(weights))), 0).astype(np.int64)
    while taken.sum() < count:
        taken[np.argmin((taken + 0.5) / weights)] += 1
    return taken.tolist()


def random_keys(size: int, seed: int, *spawn_key: int) -> NDArray[np.uint64]:
    """Return raw random bits. NumPy keeps their stream fixed between releases, but not that of `permutation`."""
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=spawn_key)).random_raw(size)
