"""Does once, at a learning rate of 0, all that the run will do at its heaviest; and then undoes it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from surefit.checkpoint.atomic import new_folder, remove
from surefit.checkpoint.export import mismatch
from surefit.checkpoint.state import State
from surefit.checkpoint.store import Checkpoint, CheckpointStore
from surefit.checks.disk import bytes_in
from surefit.checks.guards import Guards
from surefit.checks.model import check_gradients
from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Working
from surefit.core.liveness import liveness
from surefit.core.reporter import Reporter
from surefit.data.examples import Example
from surefit.distributed.engine import Engine
from surefit.models.fastpath.proofs import tolerance
from surefit.models.model import Model
from surefit.objectives import Objective

WHEN = "in the rehearsal"


@dataclass(frozen=True)
class Rehearsed:
    tokens_per_second: float  # over all ranks
    checkpoint_bytes: int
    export_bytes: int


@dataclass(frozen=True)
class Rehearsal:
    config: Config
    model: Model
    engine: Engine
    objective: Objective
    guards: Guards
    reporter: Reporter
    folder: Path  # scratch, beside the run's own files

    def run(
        self, heaviest: list[Example], held_out: list[Example], export: Callable[[Path, Checkpoint], list[str]]
    ) -> Rehearsed:
        """`heaviest` is one rank's share. `export` writes a checkpoint as a model, and returns its faults."""
        world, objective = self.engine.site.world, self.objective
        start = self._outline()
        self.reporter.emit(Working("rehearsing", 0, 3))
        # The optimizer's state exists after this, as it does in every step but the first.
        first = self._update(self.guards.fixed[:1], heaviest=False)
        began = time.perf_counter()
        second = self._update(heaviest * world.size, heaviest=True)
        seconds = max(world.gather("the rehearsal's time", time.perf_counter() - began))
        norm = max(first["grad_norm"], second["grad_norm"])
        check_gradients(self.engine, norm, self.config, self.model.architecture, self.reporter)
        self.reporter.emit(Working("rehearsing", 1, 3))
        if held_out:
            liveness.enter("evaluation")
            self.guards.require_finite({"eval_loss": objective.probe(held_out)}, WHEN)
        liveness.enter("saving")
        try:
            checkpoint, checkpoint_bytes = self._save()
            self.reporter.emit(Working("rehearsing", 2, 3))
            faults = []
            if world.is_main:
                with new_folder(self.folder / "model", lasting=False) as folder:
                    faults = export(folder, checkpoint)
            if found := world.first_of("reloading the rehearsal's export", faults):
                hint = "nothing was trained; look at model.config and adapter, and please report this with the config"
                self.reporter.fail(mismatch("\n".join(found[:4]), hint))
            exported = world.gather("the rehearsal's export", world.is_main and bytes_in(self.folder / "model"))[0]
            self._load_and_undo(checkpoint, start)
            world.wait("the rehearsal's files")
        finally:
            if world.is_main:
                remove(self.folder)
        self._require_same_model()
        return Rehearsed(second["tokens"] / seconds, checkpoint_bytes, exported)

    def _update(self, examples: list[Example], heaviest: bool) -> dict[str, float]:
        metrics = self.objective.rehearse(examples, heaviest)
        self.guards.require_finite(metrics, WHEN)
        return metrics

    def _outline(self) -> State[None]:
        """The names of the state's tensors, and its plain values, over all ranks."""
        own = self.objective.state()
        ranks = self.engine.site.world.gather("the state at the start", (list(own.tensors), own.values))
        values = {key: value for _, theirs in ranks for key, value in theirs.items()}
        return State({name: None for theirs, _ in ranks for name in theirs}, values)

    def _save(self) -> tuple[Checkpoint, int]:
        store, state = CheckpointStore(self.folder, self.engine.site.world, lasting=False), self.objective.state()
        needed = self.guards.before_save(0, state)
        store.save(0, state, {})
        return store.at(0), needed

    def _load_and_undo(self, checkpoint: Checkpoint, start: State[None]) -> None:
        """No weight has moved, so the checkpoint holds all that the state held at the start."""
        saved = checkpoint.state()
        self.objective.load_state(saved)
        self.objective.load_state(State({name: saved.tensors[name] for name in start.tensors}, start.values))

    def _require_same_model(self) -> None:
        was, now = self.guards.first_loss, self.guards.fixed_loss(WHEN)
        if abs(now - was) > tolerance(self.model) * max(1.0, was):
            message = "a checkpoint of this run, loaded back, is not the model that was saved"
            hint = "choose another parallel.engine, and please report this with the config"
            raise Diagnosis("bad-checkpoint", message, saw=f"its loss was {was:.6g}, and is {now:.6g}", help=hint)


def micro_batch_of(tokens: int, longest: Example, config: Config) -> list[Example]:
    """The longest example as often as it fits, and its end to fill what is left."""
    virtual_tokens, (answers, new_tokens) = config.virtual_tokens, config.objective.sampled
    if type(longest) is not Example:  # a part of a pair or of a prompt would not be one
        size = answers * (longest.tokens + new_tokens + virtual_tokens * len(longest.sequences))
        return [longest] * -(-tokens // size)
    copies, left = divmod(tokens, longest.tokens + virtual_tokens)
    left -= virtual_tokens
    if left < 2:
        return [longest] * copies
    if longest.encoder_decoder:
        source = max(1, left * len(longest.input_ids) // longest.tokens)
        ids, labels = longest.input_ids[-source:], longest.labels[: max(1, left - source)]
    else:
        ids = labels = longest.input_ids[-left:]
    return [longest] * copies + [replace(longest, input_ids=ids, labels=labels)]
