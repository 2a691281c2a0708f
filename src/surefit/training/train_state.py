"""Where a run stands, and when that is saved."""

import time
from dataclasses import asdict, dataclass, replace

from surefit.checkpoint.store import CheckpointStore
from surefit.checks.guards import Guards
from surefit.config import Config
from surefit.core.events import Emit, Saved
from surefit.core.liveness import liveness
from surefit.data.corpus import Corpus
from surefit.objectives import Objective
from surefit.training.provenance import Origin
from surefit.training.run_definition import define

SECONDS_BETWEEN_SAVES = 600
MOST_TIME_SAVING = 0.05


@dataclass
class TrainState:
    step: int = 0
    opening_loss: float = 0.0  # of step 1
    evaluated: int | None = None  # the step of the latest evaluation
    first_loss: float | None = None  # held out, before training
    last_loss: float | None = None
    best_loss: float | None = None  # of the evaluations after step 0
    best_step: int | None = None
    since_best: int = 0

    def note_evaluation(self, loss: float) -> None:
        self.evaluated, self.last_loss = self.step, loss
        if self.step == 0:
            self.first_loss = loss
        elif self.best_loss is None or loss < self.best_loss:
            self.best_loss, self.best_step, self.since_best = loss, self.step, 0
        else:
            self.since_best += 1

    def out_of_patience(self, patience: int | None) -> bool:
        return patience is not None and self.since_best >= patience


class Checkpointer:
    def __init__(
        self,
        store: CheckpointStore,
        config: Config,
        corpus: Corpus,
        objective: Objective,
        guards: Guards,
        progress: TrainState,
        origin: Origin,
        emit: Emit,
    ) -> None:
        self._store = store
        self._config = config
        self._corpus = corpus
        self._objective = objective
        self._guards = guards
        self._progress = progress
        self._origin = origin
        self._emit = emit
        self._saved = replace(progress)
        self._next_time = time.monotonic() + SECONDS_BETWEEN_SAVES

    def is_due(self) -> bool:
        train, progress = self._config.train, self._progress
        if train.keep_best and progress.best_step == progress.step:
            return True
        return progress.step % int(train.save_every) == 0 if train.save_every else time.monotonic() >= self._next_time

    def save(self) -> None:
        progress, train = self._progress, self._config.train
        if progress.step == 0 or progress == self._saved:
            return
        liveness.enter("saving")
        start = time.monotonic()
        run = {
            "progress": asdict(progress),
            "definition": define(self._config, self._corpus, progress.step),
            "origin": self._origin,
        }
        state = self._objective.state()
        self._guards.before_save(progress.step, state)
        path = self._store.save(progress.step, state, run)
        if not self._guards.may_be_ruined:
            self._store.prune(progress.step, train.keep_checkpoints, progress.best_step if train.keep_best else None)
        self._saved = replace(progress)
        now = time.monotonic()
        self._next_time = now + max(SECONDS_BETWEEN_SAVES, (now - start) / MOST_TIME_SAVING)
        self._emit(Saved(path))
