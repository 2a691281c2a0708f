"""Makes steps from sources that are read and tokenized during training."""

import hashlib
import heapq
import random
from collections.abc import Iterator, Sequence
from itertools import count, islice

from surefit.config import TrainConfig
from surefit.data.examples import Example
from surefit.data.row_stats import RowStats
from surefit.data.steps import TokenCounts
from surefit.data.tokenization.dataset import TokenizedDataset

SHUFFLE_WINDOW = 1000


class StreamSteps:
    """A step still follows from the seed and its number, but reaching it means reading all that comes before."""

    def __init__(
        self, datasets: Sequence[TokenizedDataset], train: TrainConfig, shuffle: bool, first: list[Example]
    ) -> None:
        assert train.steps
        self.total = self.per_epoch = train.steps
        self._datasets = datasets
        self._first = first
        self._train = train
        self._shuffle = shuffle
        self._first_passes: dict[int, RowStats] = {}
        self._current: list[Example] = []
        self._rewind()

    def examples(self, step: int) -> list[Example]:
        if step < self._step:
            self._rewind()
        while self._step < step:
            self._current = next(self._batches)
            self._step += 1
            for example in self._current:
                self._digest.update(example.to_bytes())
        return self._current

    def digest(self, step: int) -> str:
        self.examples(step)
        return self._digest.hexdigest()

    def token_counts(self) -> TokenCounts:
        longest, size = max(self._first, key=lambda example: example.tokens), self._train.batch_size or 0
        if budget := self._train.batch_tokens:
            return TokenCounts(longest, max(budget, longest.tokens), budget * self.total)
        tokens = sum(example.tokens for example in self._first) * size * self.total // len(self._first)
        return TokenCounts(longest, longest.tokens * size, tokens)

    def row_stats(self) -> list[RowStats]:
        """Return what has happened to the rows read so far, counting each row once."""
        return [self._first_passes.get(index, dataset.stats) for index, dataset in enumerate(self._datasets)]

    def _rewind(self) -> None:
        self._step = 0
        self._digest = hashlib.sha256()
        self._current = []
        self._batches: Iterator[list[Example]] = self._cut(self._mixed())

    def _cut(self, examples: Iterator[Example]) -> Iterator[list[Example]]:
        while self._train.batch_size:
            yield list(islice(examples, self._train.batch_size))
        batch: list[Example] = []
        tokens = 0
        for example in examples:
            if batch and tokens + example.tokens > (self._train.batch_tokens or 0):
                yield batch
                batch, tokens = [], 0
            batch.append(example)
            tokens += example.tokens
        yield batch

    def _mixed(self) -> Iterator[Example]:
        """With weights, each source repeats at its own pace. Without, they take turns until all have run out."""
        for epoch in count():
            timed = [self._timed(index, epoch) for index in range(len(self._datasets))]
            yield from (example for _, example in heapq.merge(*timed, key=lambda pair: pair[0]))

    def _timed(self, index: int, epoch: int) -> Iterator[tuple[float, Example]]:
        weight = self._datasets[index].source.weight
        examples = (example for n in (count() if weight else [epoch]) for example in self._one_pass(index, n))
        return (((drawn + 0.5) / (weight or 1), example) for drawn, example in enumerate(examples))

    def _one_pass(self, index: int, number: int) -> Iterator[Example]:
        rng = random.Random(f"{self._train.seed}/{index}/{number}")
        window: list[Example] = []
        for example in self._datasets[index]:
            window.append(example)
            if not self._shuffle or len(window) >= SHUFFLE_WINDOW:
                yield window.pop(int(rng.random() * len(window)))
        self._first_passes.setdefault(index, self._datasets[index].stats)
        while window:
            yield window.pop(int(rng.random() * len(window)))
