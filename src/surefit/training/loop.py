"""The training loop. It knows nothing of what it trains, or on what."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from surefit.checks.guards import Guards
from surefit.config import Config
from surefit.core.diagnoses import Diagnosis, Interrupted
from surefit.core.events import Emit, Evaluated, Started, Stepped, Working
from surefit.core.liveness import liveness
from surefit.core.world import World
from surefit.data.corpus import Corpus
from surefit.data.examples import Example
from surefit.data.steps import random_keys
from surefit.objectives import Objective
from surefit.training.lr_schedule import learning_rate
from surefit.training.signals import SignalHandler
from surefit.training.train_state import Checkpointer, TrainState

EVAL_EXAMPLES_AT_ONCE = 64
MOST_PROFILES = 500


@dataclass
class Loop:
    config: Config
    objective: Objective
    guards: Guards
    world: World
    corpus: Corpus
    progress: TrainState
    saver: Checkpointer
    interrupts: SignalHandler
    emit: Emit
    profile: Callable[[], object]

    def run(self) -> None:
        progress, train, total = self.progress, self.config.train, self.corpus.steps.total
        self.emit(Started(progress.step, total))
        try:
            while True:
                due = progress.step in (0, total) or (train.eval_every and progress.step % int(train.eval_every) == 0)
                if self.corpus.held_out and due and progress.evaluated != progress.step:
                    self._evaluate(progress.step)
                if progress.step == total or progress.out_of_patience(train.patience):
                    break
                if self._agree(self.saver.is_due()):
                    self.saver.save()
                self._step(progress.step + 1, total)
                if progress.step % (1 + total // MOST_PROFILES) == 0:
                    self.profile()
        except Interrupted as interrupt:
            if interrupt.between_steps:
                self.saver.save()
            raise
        self.guards.at_end(progress.step)
        self.saver.save()

    def _agree(self, save: bool = False) -> bool:
        """One rank's clock or signal decides for all. Raises to stop; returns whether to save."""
        saves, signals = zip(*self.world.gather("the next step", (save, self.interrupts.received)), strict=True)
        if any(signals):
            raise Interrupted(max(signals), between_steps=True)
        return any(saves)

    def _step(self, step: int, total: int) -> None:
        start = time.perf_counter()
        examples = self._streamed(step) if self.config.data.stream else self.corpus.steps.examples(step)
        lr = learning_rate(self.config.optimizer, step, total)
        # Dropout follows from the seed, the step and the rank, so a checkpoint needs no random state.
        torch.manual_seed(int(random_keys(self.world.rank + 1, self.config.train.seed, 0, 0, 0, step)[-1]))
        metrics = self.objective.step(examples, lr, step) | {"lr": lr, "seconds": time.perf_counter() - start}
        self.emit(Stepped(step, metrics))
        self.guards.require_finite(metrics, f"at step {step}")
        for event in self.objective.news():
            self.emit(event)
        self.progress.step = step
        if step == 1:
            self.progress.opening_loss = metrics["loss"]
        liveness.stepped(step, metrics["seconds"])
        self.guards.after_step(step, metrics, self.progress.opening_loss)

    def _streamed(self, step: int) -> list[Example]:
        """If a stream fails, be it on one rank alone, the steps before are sound and are saved."""
        liveness.enter("tokenizing")
        try:
            examples, failure = self.corpus.steps.examples(step), None
        except Diagnosis as diagnosis:
            examples, failure = [], diagnosis.fields()
        if failure := self.world.first_of("the stream", failure):
            self.saver.save()
            raise Diagnosis(**failure)
        return examples

    def _evaluate(self, step: int) -> None:
        liveness.enter("evaluation")
        metrics = self.objective.evaluate(self._held_out_batches())
        self.emit(Evaluated(step, metrics))
        self.guards.require_finite(metrics, f"at step {step}")
        self.progress.note_evaluation(metrics["eval_loss"])

    def _held_out_batches(self) -> Iterator[Sequence[Example]]:
        examples, done, total = self.corpus.held_out_examples(), 0, sum(map(len, self.corpus.held_out))
        while batch := list(islice(examples, EVAL_EXAMPLES_AT_ONCE * self.world.size)):
            self._agree()
            self.emit(Working("evaluating", done, total))
            yield batch
            done += len(batch)
