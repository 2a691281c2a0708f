"""One rank's part in a run: new, resumed, or already done."""

import uuid
from functools import partial

from surefit.checkpoints.atomic import write_text
from surefit.checkpoints.store import Checkpoint, CheckpointStore
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note, Sampled, to_all
from surefit.events.pulse import pulse
from surefit.models.generation import answer, answer_text, prompt_ids
from surefit.models.memory import memory_errors_explained
from surefit.ranks.world import World
from surefit.training.assembling import Assembled, assemble
from surefit.training.definition import define, shared_settings
from surefit.training.ending import Ending
from surefit.training.exporting import export_model
from surefit.training.folder import RunFolder
from surefit.training.interrupts import Interrupts
from surefit.training.job import Job
from surefit.training.loop import Loop
from surefit.training.preparing import Prepared, prepare
from surefit.training.progress import Progress, Saver
from surefit.training.resuming import is_done, place_to_resume
from surefit.training.trials import for_trial

SAMPLE_TOKENS = 64


class Run:
    """Rank 0 alone writes the run's files, apart from checkpoints. Whoever started the ranks records a failure."""

    def __init__(self, job: Job, world: World, interrupts: Interrupts, emit: Emit) -> None:
        self._job = job
        self._world = world
        self._folder = RunFolder(job.config.output)
        self._store = CheckpointStore(self._folder.checkpoints, world)
        self._interrupts = interrupts
        self._emit = emit
        self._progress = Progress()

    def train(self) -> Ending:
        with memory_errors_explained():
            prepared, trial = self._prepare(), self._job.trial
            if not is_done(self._folder, prepared, self._emit):
                pulse.enter("loading")
                checkpoint, self._progress = place_to_resume(self._folder, self._store, prepared, self._emit)
                pulse.step = self._progress.step
                # In a list, so that the export can free the model.
                run = [assemble(prepared, self._emit, self._world, plain=bool(trial and trial.plain))]
                self._run_loop(prepared, run[0], checkpoint)
                if not trial:
                    self._export(prepared, run)
        # From rank 0, since a shared file system may be slow to show its file to the rest.
        summary = self._folder.summary() if self._world.leads else {}
        step, loss = self._world.gather("the end of the run", (summary.get("step", 0), summary.get("eval_loss")))[0]
        return Ending("done", step, eval_loss=loss)

    def _prepare(self) -> Prepared:
        config, world = self._job.config, self._world
        world.require_same("their configs", shared_settings(config), "give every machine the same config")
        self._require_shared_folder()
        pulse.enter("tokenizing")
        with world.one_first("the data"):
            prepared = prepare(config, self._emit)
        facts = {name: value for name, value in define(config, prepared.corpus, 1).items() if name != "config"}
        world.require_same("their data", facts, "give every machine the same data and tokenizer")
        return for_trial(prepared, self._job.trial, world, self._emit) if self._job.trial else prepared

    def _require_shared_folder(self) -> None:
        world = self._world
        if world.size == 1:
            return
        mark = self._folder.path / f".seen-{uuid.uuid4().hex}"
        if world.leads:
            write_text(mark, "")
        name = world.gather("marking the output", mark.name)[0]
        seen = world.gather("finding the output", mark.with_name(name).exists())
        if world.leads:
            mark.unlink()
        if not all(seen):
            rank = seen.index(False)
            message = f"rank {rank} on {world.members[rank].host} does not see rank 0's {self._folder.path}"
            hint = "put output on a file system that all machines share: each rank saves its own part there"
            raise Diagnosis("bad-launch", message, help=hint, rank=rank)

    def _run_loop(self, prepared: Prepared, run: Assembled, checkpoint: Checkpoint | None) -> None:
        progress, corpus, world = self._progress, prepared.corpus, self._world
        frozen = run.base_weights if run.config.adapter else None
        if checkpoint and checkpoint.run["frozen_weights"] != frozen:
            message = f"the weights of {run.config.model.name} are not those that this adapter was trained on"
            raise Diagnosis("run-changed", message, help="restore them, or set output to a new folder")
        if checkpoint:
            run.objective.load_state(checkpoint.state())
        else:
            self._sample("before", prepared, run)
        if self._job.trial and self._job.trial.plain:
            self._store.save(0, run.objective.state(), {})  # what both sides' movement is measured from
        world.wait("the start of training")
        if world.leads:
            self._folder.begin(run.config, progress.step, progress.evaluated)
        pulse.begun = True
        pulse.on_move()
        saver = Saver(self._store, run.config, corpus, run.objective, progress, frozen, self._emit)
        emit = to_all(self._folder.record, self._emit) if world.leads else self._emit
        try:
            with self._interrupts.deferred():
                Loop(run.config, run.objective, run.engine, corpus, progress, saver, self._interrupts, emit).run()
        finally:
            corpus.report_streams()
        if progress.step < corpus.steps.total:
            self._emit(
                Note(f"stopping early: {progress.since_best} evaluations have not beaten step {progress.best_step}")
            )

    def _export(self, prepared: Prepared, held: list[Assembled]) -> None:
        progress, corpus = self._progress, prepared.corpus
        config, step, loss = held[0].config, progress.step, progress.last_loss
        if config.train.keep_best and progress.best_step not in (None, step):
            step, loss = progress.best_step or step, progress.best_loss
        pulse.enter("exporting")
        checkpoint = self._store.at(step)
        if step != progress.step:
            held[0].objective.load_state(checkpoint.state())
        if loss is not None and progress.first_loss is not None and loss >= progress.first_loss:
            self._emit(Note(f"held-out loss did not fall: {progress.first_loss:.4f} to {loss:.4f}", warning=True))
        self._sample("after", prepared, held[0])
        difference = export_model(self._folder.model, held, checkpoint, corpus, self._emit)
        if self._world.leads:
            definition = define(config, corpus, progress.step)
            self._folder.conclude("done", progress.step, exported_step=step, eval_loss=loss, definition=definition)
        self._emit(
            Note(f"done: {self._folder.model} holds step {step}; reloaded, its loss differs by {difference:.0e}")
        )

    def _sample(self, when: str, prepared: Prepared, run: Assembled) -> None:
        if not run.config.train.sample_prompts:
            return
        model, corpus = run.model, prepared.corpus
        tokenizer = corpus.tokenizer_for_export()
        ask = partial(answer, model.network, model.architecture, model.hardware, in_lockstep=self._world.size > 1)
        with model.unpacked():
            for prompt in run.config.train.sample_prompts:
                ids = prompt_ids(tokenizer, prompt, run.config.data)
                new = run.engine.call(model, partial(ask, ids, corpus.stop_tokens(), SAMPLE_TOKENS))
                self._emit(Sampled(when, prompt, answer_text(tokenizer, new)))
