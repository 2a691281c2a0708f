"""One rank's part in a run: new, resumed, or already done."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from surefit.checkpoint.store import Checkpoint, CheckpointStore
from surefit.checks.data import check_data
from surefit.checks.disk import require_shared
from surefit.checks.environment import versions
from surefit.checks.guards import Guards
from surefit.checks.model import check_tokenizer
from surefit.checks.weight_updates import warn_of_rates
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note, Profiled, Sampled, to_all
from surefit.core.liveness import liveness
from surefit.core.reporter import Reporter
from surefit.core.world import World
from surefit.data.corpus import Corpus
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.out_of_memory import memory_errors_explained
from surefit.models.prompts import answer, answer_text, prompt_ids
from surefit.training.export import export_model
from surefit.training.job import Job
from surefit.training.loop import Loop
from surefit.training.migration import prepare_as_begun
from surefit.training.provenance import Origin, origin_of, pinned, require_same_others
from surefit.training.rehearsal import check_room, plan_of, rehearse
from surefit.training.resolve_data import Prepared
from surefit.training.result import RunResult
from surefit.training.resume import is_done, place_to_resume, require_as_exported, why_export_again
from surefit.training.run_definition import define, shared_settings
from surefit.training.run_folder import RunFolder
from surefit.training.signals import SignalHandler
from surefit.training.summary import NOTHING_LEFT, Plan
from surefit.training.train_state import Checkpointer, TrainState
from surefit.training.trainer import Assembled, assemble
from surefit.training.verify_config import for_trial

SAMPLE_TOKENS = 64
CUT = f" … (cut at {SAMPLE_TOKENS} tokens)"


class Run:
    """Rank 0 alone writes the run's files, apart from checkpoints. Whoever started the ranks records a failure."""

    def __init__(self, job: Job, world: World, interrupts: SignalHandler, emit: Emit) -> None:
        self._job = job
        self._world = world
        self._folder = RunFolder(job.config.output)
        self._store = CheckpointStore(self._folder.checkpoints, world)
        self._interrupts = interrupts
        self._emit = emit
        self._reporter = Reporter(job.config.checks.warn, emit)
        self._progress = TrainState()
        self._origin: Origin = {}

    def train(self) -> RunResult:
        job = self._job
        with memory_errors_explained():
            prepared = self._prepare()
            if is_done(self._folder, prepared) and self._keep_or_rebuild(prepared):
                plan = NOTHING_LEFT
            else:
                liveness.enter("loading")
                checkpoint, self._progress = place_to_resume(self._folder, self._store, prepared, self._emit)
                liveness.step = self._progress.step
                self._check_before_loading(prepared)
                run = [self._assemble(prepared, checkpoint)]  # in a list, so that the export can free the model
                plan = self._check_and_train(prepared, run[0], checkpoint)
                if not (job.trial or job.check_only):
                    self._export(prepared, run)
        if job.check_only:
            return RunResult("done", self._progress.step, plan=asdict(plan))
        # From rank 0, since a shared file system may be slow to show its file to the rest.
        summary = self._folder.summary() if self._world.is_main else {}
        step, loss = self._world.gather("the end of the run", (summary.get("step", 0), summary.get("eval_loss")))[0]
        return RunResult("done", step, eval_loss=loss)

    def _prepare(self) -> Prepared:
        config, world = self._job.config, self._world
        world.require_same("their configs", shared_settings(config), "give every machine the same config")
        require_shared(self._folder.path, world)
        self._emit(Note(versions(config)))
        liveness.enter("tokenizing")
        with world.local_main_first("the data"):
            prepared = prepare_as_begun(pinned(config, self._folder), self._folder, self._emit)
        facts = {name: value for name, value in define(config, prepared.corpus, 1).items() if name != "config"}
        world.require_same("their data", facts, "give every machine the same data and tokenizer")
        return for_trial(prepared, self._job.trial, world, self._emit) if self._job.trial else prepared

    def _keep_or_rebuild(self, prepared: Prepared) -> bool:
        """Export a finished run's model again if it is damaged. Return False if that takes more training."""
        folder, world = self._folder, self._world
        liveness.enter("loading")
        own = (folder.summary(), why_export_again(folder, prepared.config)) if world.is_main else ({}, None)
        summary, reason = world.gather("looking at the exported model", own)[0]
        if not reason:
            self._emit(Note(f"{folder.path} is already done, at step {summary['step']}"))
            return True
        try:
            checkpoint = self._store.at(summary["exported_step"])
        except Diagnosis as lost:
            self._emit(Note(f"{reason}, and {lost.message}", warning=True))
            return False
        self._emit(Note(f"{reason}, so training rebuilds it from {checkpoint.folder}", warning=True))
        if self._job.check_only:
            return True
        held = [self._assemble(prepared, checkpoint)]
        held[0].objective.load_state(checkpoint.state())
        liveness.enter("exporting")
        _, manifest = export_model(folder.model, held, checkpoint, prepared.corpus, self._origin, self._reporter)
        if manifest:
            facts: dict[str, Any] = {key: value for key, value in summary.items() if key != "versions"}
            facts |= {"model": asdict(manifest), "origin": self._origin}
            folder.conclude(**facts)
        self._emit(Note(f"done: {folder.model} holds step {checkpoint.step} again"))
        return True

    def _assemble(self, prepared: Prepared, checkpoint: Checkpoint | None) -> Assembled:
        job, train = self._job, prepared.config.train
        was_wide = checkpoint and checkpoint.run["definition"]["config"]["train"]["precision"] == "fp32"
        if was_wide and choose_hardware(train.device, train.precision).may_widen:  # fp16 would overflow again
            prepared = replace(prepared, config=prepared.config.with_values(train=train.with_values(precision="fp32")))
        run = assemble(prepared, self._emit, self._world, plain=bool(job.trial and job.trial.plain))
        require_as_exported(run.config)
        recorded = checkpoint and checkpoint.run.get("origin")
        self._origin = recorded or origin_of(run.config, job.config.model.revision, run.settled.others)
        return run

    def _check_before_loading(self, prepared: Prepared) -> None:
        check_tokenizer(prepared.config, prepared.vocabulary, self._reporter)
        warn_of_rates(prepared.config, prepared.corpus.steps.total, self._reporter)
        check_data(prepared.corpus, prepared.vocabulary, self._reporter)

    def _check_and_train(self, prepared: Prepared, run: Assembled, checkpoint: Checkpoint | None) -> Plan:
        config, corpus, step = run.config, prepared.corpus, self._progress.step
        guards = Guards(config, run.model, run.engine, run.objective, corpus, self._reporter)
        self._emit(Note(guards.start))
        rehearses = config.checks.rehearsal and not self._job.trial and step < corpus.steps.total
        rehearsed = rehearse(run, corpus, guards, self._reporter, self._folder) if rehearses else None
        saved = [self._folder.checkpoints / f"step-{each}" for each in self._store.steps() if each <= step]
        plan = plan_of(run, corpus, step, rehearsed, saved)
        check_room(plan, run, self._folder, self._reporter)
        if checkpoint:
            run.objective.load_state(checkpoint.state())
            require_same_others(self._origin, run.settled.others)
        else:
            self._sample("before", prepared, run)
        if not self._job.check_only:
            self._emit(Note(str(plan)))
            self._run_loop(corpus, run, guards)
        return plan

    def _run_loop(self, corpus: Corpus, run: Assembled, guards: Guards) -> None:
        progress, world = self._progress, self._world
        guards.begin(resumed=progress.step > 0)
        if self._job.trial and self._job.trial.plain:
            self._store.save(0, run.objective.state(), {})  # what both sides' movement is measured from
        profile = partial(self._profile, run.model.hardware)
        profile()  # it waits for every rank, too
        if world.is_main:
            self._folder.begin(run.config, progress.step, progress.evaluated, world.size)
        liveness.begun = True
        liveness.on_move()
        saver = Checkpointer(self._store, run.config, corpus, run.objective, guards, progress, self._origin, self._emit)
        emit = to_all(self._folder.record, self._emit) if world.is_main else self._emit
        loop = Loop(run.config, run.objective, guards, world, corpus, progress, saver, self._interrupts, emit, profile)
        try:
            with self._interrupts.deferred():
                loop.run()
        finally:
            corpus.report_streams()
        if progress.step < corpus.steps.total:
            self._emit(
                Note(f"stopping early: {progress.since_best} evaluations have not beaten step {progress.best_step}")
            )
        if run.config.train.keep_best and progress.best_step and progress.best_step != progress.step:
            run.objective.load_state(self._store.at(progress.best_step).state())  # it is what will be exported
            guards.require_change(progress.best_step)

    def _export(self, prepared: Prepared, held: list[Assembled]) -> None:
        progress, corpus = self._progress, prepared.corpus
        config, step, loss = held[0].config, progress.step, progress.last_loss
        hardware, planned = held[0].model.hardware, sum(held[0].footprint.device.values())
        if config.train.keep_best and progress.best_step not in (None, step):
            step, loss = progress.best_step or step, progress.best_loss
        liveness.enter("exporting")
        checkpoint = self._store.at(step)
        if loss is not None and progress.first_loss is not None and loss >= progress.first_loss:
            sign, text = (1, "loss did not fall") if held[0].objective.loss_falls else (-1, "reward did not rise")
            self._emit(Note(f"held-out {text}: {sign * progress.first_loss:.4f} to {sign * loss:.4f}", warning=True))
        self._sample("after", prepared, held[0])
        difference, manifest = export_model(self._folder.model, held, checkpoint, corpus, self._origin, self._reporter)
        memory = {"planned": planned, "peak": max(self._profile(hardware).peak_memory)}
        if manifest:
            definition = define(config, corpus, progress.step)
            facts: dict[str, Any] = {
                "exported_step": step,
                "eval_loss": loss,
                "rows": corpus.accounts,
                "memory": memory,
                "origin": self._origin,
                "model": asdict(manifest),
            }
            self._folder.conclude("done", progress.step, **facts, definition=definition)
        self._emit(
            Note(f"done: {self._folder.model} holds step {step}; reloaded, its loss differs by {difference:.0e}")
        )

    def _profile(self, hardware: Hardware) -> Profiled:
        ranks = self._world.gather("the time and the memory", (liveness.take_seconds(), hardware.peak_memory))
        self._emit(event := Profiled(self._progress.step, [own[0] for own in ranks], [own[1] for own in ranks]))
        return event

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
                self._emit(Sampled(when, prompt, answer_text(tokenizer, new) + CUT * (len(new) == SAMPLE_TOKENS)))
