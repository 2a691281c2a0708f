"""The training loop. It knows nothing of what it trains, or on what."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from surefit.config import Config
from surefit.data.corpus import Corpus
from surefit.data.examples import Example
from surefit.data.steps import random_keys
from surefit.diagnoses import Diagnosis, Interrupted
from surefit.events import Emit, Evaluated, Started, Stepped, Working
from surefit.models.proofs import not_finite
from surefit.objectives import Objective
from surefit.training.progress import Progress, Saver
from surefit.training.schedule import learning_rate

EVAL_EXAMPLES_AT_ONCE = 64


@dataclass
class Loop:
    config: Config
    objective: Objective
    corpus: Corpus
    progress: Progress
    saver: Saver
    check_interrupt: Callable[[], None]
    emit: Emit

    def run(self) -> None:
        progress, train, total = self.progress, self.config.train, self.corpus.steps.total
        self.emit(Started(progress.step, total))
        try:
            while True:
                due = progress.step in (0, total) or (train.eval_every and progress.step % train.eval_every == 0)
                if self.corpus.held_out and due and progress.evaluated != progress.step:
                    self._evaluate()
                if progress.step == total or progress.out_of_patience(train.patience):
                    break
                if self.saver.is_due():
                    self.saver.save()
                self.check_interrupt()
                self._step(progress.step + 1, total)
        except Interrupted as interrupt:
            if interrupt.between_steps:
                self.saver.save()
            raise
        self.saver.save()

    def _step(self, step: int, total: int) -> None:
        start = time.perf_counter()
        try:
            examples = self.corpus.steps.examples(step)
        except Diagnosis:
            self.saver.save()  # a stream has met a bad row, and the steps before it are sound
            raise
        lr = learning_rate(self.config.optimizer, step, total)
        # Dropout follows from the seed and the step, so a checkpoint needs no random state.
        torch.manual_seed(int(random_keys(1, self.config.train.seed, 0, 0, 0, step)[0]))
        metrics = self.objective.step(examples, lr)
        self.emit(Stepped(step, metrics | {"lr": lr, "seconds": time.perf_counter() - start}))
        for name, what in (("loss", "loss"), ("grad_norm", "gradient")):
            if not math.isfinite(metrics[name]):
                raise not_finite(self.config.train.precision, f"the {what} at step {step}", examples)
        self.progress.step = step

    def _evaluate(self) -> None:
        step = self.progress.step
        metrics = self.objective.evaluate(self._held_out_batches())
        self.emit(Evaluated(step, metrics))
        if not math.isfinite(metrics["eval_loss"]):
            raise not_finite(self.config.train.precision, f"the held-out loss at step {step}", [])
        self.progress.note_evaluation(metrics["eval_loss"])

    def _held_out_batches(self) -> Iterator[Sequence[Example]]:
        examples, done, total = self.corpus.held_out_examples(), 0, sum(map(len, self.corpus.held_out))
        while batch := list(islice(examples, EVAL_EXAMPLES_AT_ONCE)):
            self.check_interrupt()
            self.emit(Working("evaluating", done, total))
            yield batch
            done += len(batch)
