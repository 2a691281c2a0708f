"""The training loop. It knows nothing of what it trains, or on what."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from surefit.config import Config
from surefit.data.corpus import Corpus
from surefit.data.examples import Example
from surefit.data.steps import random_keys
from surefit.diagnoses import Diagnosis, Interrupted
from surefit.engines import Engine
from surefit.events import Emit, Evaluated, Started, Stepped, Working
from surefit.events.pulse import pulse
from surefit.models.proofs import not_finite
from surefit.objectives import Objective
from surefit.training.interrupts import Interrupts
from surefit.training.progress import Progress, Saver
from surefit.training.schedule import learning_rate

EVAL_EXAMPLES_AT_ONCE = 64


@dataclass
class Loop:
    config: Config
    objective: Objective
    engine: Engine
    corpus: Corpus
    progress: Progress
    saver: Saver
    interrupts: Interrupts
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
                if self._agree(self.saver.is_due()):
                    self.saver.save()
                self._step(progress.step + 1, total)
        except Interrupted as interrupt:
            if interrupt.between_steps:
                self.saver.save()
            raise
        self.saver.save()

    def _agree(self, save: bool = False) -> bool:
        """One rank's clock or signal decides for all. Raises to stop; returns whether to save."""
        saves, signals = zip(
            *self.engine.site.world.gather("the next step", (save, self.interrupts.received)), strict=True
        )
        if any(signals):
            raise Interrupted(max(signals), between_steps=True)
        return any(saves)

    def _step(self, step: int, total: int) -> None:
        start = time.perf_counter()
        examples = self._streamed(step) if self.config.data.stream else self.corpus.steps.examples(step)
        lr = learning_rate(self.config.optimizer, step, total)
        # Dropout follows from the seed, the step and the rank, so a checkpoint needs no random state.
        torch.manual_seed(int(random_keys(self.engine.site.world.rank + 1, self.config.train.seed, 0, 0, 0, step)[-1]))
        metrics = self.objective.step(examples, lr)
        seconds = time.perf_counter() - start
        self.emit(Stepped(step, metrics | {"lr": lr, "seconds": seconds}))
        for name, what in (("loss", "loss"), ("grad_norm", "gradient")):
            if not math.isfinite(metrics[name]):
                raise self._not_finite(f"the {what} at step {step}", examples)
        self.progress.step = step
        pulse.stepped(step, seconds)

    def _streamed(self, step: int) -> list[Example]:
        """If a stream fails, be it on one rank alone, the steps before are sound and are saved."""
        pulse.enter("tokenizing")
        try:
            examples, failure = self.corpus.steps.examples(step), None
        except Diagnosis as diagnosis:
            examples, failure = [], diagnosis.fields()
        if failure := next(filter(None, self.engine.site.world.gather("the stream", failure)), None):
            self.saver.save()
            raise Diagnosis(**failure)
        return examples

    def _evaluate(self) -> None:
        step = self.progress.step
        pulse.enter("evaluation")
        metrics = self.objective.evaluate(self._held_out_batches())
        self.emit(Evaluated(step, metrics))
        if not math.isfinite(metrics["eval_loss"]):
            raise self._not_finite(f"the held-out loss at step {step}", [])
        self.progress.note_evaluation(metrics["eval_loss"])

    def _not_finite(self, what: str, examples: Sequence[Example]) -> Diagnosis:
        suspects, world = self.engine.suspects(), self.engine.site.world
        diagnosis = not_finite(self.config.train.precision, what, suspects.items if suspects else examples)
        diagnosis.rank = suspects.rank if suspects and world.size > 1 else None
        world.wait("the metrics of the last step")
        return diagnosis

    def _held_out_batches(self) -> Iterator[Sequence[Example]]:
        examples, done, total = self.corpus.held_out_examples(), 0, sum(map(len, self.corpus.held_out))
        while batch := list(islice(examples, EVAL_EXAMPLES_AT_ONCE * self.engine.site.world.size)):
            self._agree()
            self.emit(Working("evaluating", done, total))
            yield batch
            done += len(batch)
