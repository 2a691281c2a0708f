"""One run from its config to its verdict: new, resumed, or already done."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surefit.checkpoints.atomic import new_folder
from surefit.checkpoints.export import confirm_export, write_model
from surefit.checkpoints.store import Checkpoint, CheckpointStore
from surefit.config import Config
from surefit.diagnoses import Diagnosis, Interrupted, describe
from surefit.events import Emit, Note, Sampled, Working, to_all
from surefit.models.generation import answer, answer_text, prompt_ids
from surefit.models.loading import weights_digest
from surefit.training.assembling import Assembled, assemble
from surefit.training.definition import define
from surefit.training.folder import RunFolder
from surefit.training.interrupts import Interrupts
from surefit.training.loop import Loop
from surefit.training.preparing import Prepared, prepare
from surefit.training.progress import Progress, Saver
from surefit.training.resuming import is_done, place_to_resume
from surefit.training.summary import Summary

SAMPLE_TOKENS = 64


class Run:
    def __init__(self, config: Config, folder: RunFolder, interrupts: Interrupts, emit: Emit) -> None:
        self._config = config
        self._folder = folder
        self._store = CheckpointStore(folder.checkpoints)
        self._interrupts = interrupts
        self._emit = emit
        self._progress = Progress()
        self._begun = False

    def to_verdict(self) -> Summary:
        try:
            with _memory_errors_explained():
                return self._train()
        except Diagnosis as diagnosis:
            diagnosis.during_training = self._begun
            self._conclude("stopped" if self._begun else "refused", diagnosis)
            raise
        except Interrupted:
            self._conclude("interrupted", None)
            raise
        except Exception as error:
            self._conclude("stopped", Diagnosis("internal", "a fault in surefit itself", saw=describe(error)))
            raise

    def _conclude(self, status: str, diagnosis: Diagnosis | None) -> None:
        try:
            if self._begun:
                self._folder.conclude(status, self._progress.step, diagnosis)
            else:
                self._folder.conclude_unstarted(status, diagnosis)
        except Diagnosis as also:  # a full disk must not hide the first cause
            self._emit(Note(f"{also.message} ({also.saw})", warning=True))

    def _train(self) -> Summary:
        prepared = prepare(self._config, self._emit)
        if not is_done(self._folder, prepared, self._emit):
            checkpoint, self._progress = place_to_resume(self._folder, prepared, self._emit)
            run = [assemble(prepared, self._emit)]  # in a list, so that the export can free the model
            self._run_loop(prepared, run[0], checkpoint)
            self._export(prepared, run)
        summary = self._folder.summary()
        return Summary(summary["status"], summary["step"], self._folder.path, summary["eval_loss"])

    def _run_loop(self, prepared: Prepared, run: Assembled, checkpoint: Checkpoint | None) -> None:
        progress, corpus = self._progress, prepared.corpus
        frozen = weights_digest(run.config.model) if run.config.adapter else None
        if checkpoint and checkpoint.run["frozen_weights"] != frozen:
            message = f"the weights of {run.config.model.name} are not those that this adapter was trained on"
            raise Diagnosis("run-changed", message, help="restore them, or set output to a new folder")
        if checkpoint:
            run.objective.load_state(checkpoint.state())
        else:
            self._sample("before", prepared, run)
        self._folder.begin(run.config, progress.step, progress.evaluated)
        self._begun = True
        saver = Saver(self._store, run.config, corpus, run.objective, progress, frozen, self._emit)
        emit = to_all(self._folder.record, self._emit)
        try:
            with self._interrupts.deferred():
                Loop(run.config, run.objective, corpus, progress, saver, self._interrupts.check, emit).run()
        finally:
            corpus.report_streams()
        if progress.step < corpus.steps.total:
            self._emit(
                Note(f"stopping early: {progress.since_best} evaluations have not beaten step {progress.best_step}")
            )

    def _export(self, prepared: Prepared, held: list[Assembled]) -> None:
        run, progress, corpus = held.pop(), self._progress, prepared.corpus
        config, step, loss = run.config, progress.step, progress.last_loss
        if config.train.keep_best and progress.best_step not in (None, step):
            step, loss = progress.best_step or step, progress.best_loss
            run.objective.load_state(self._store.at(step).state())
        if loss is not None and progress.first_loss is not None and loss >= progress.first_loss:
            self._emit(Note(f"held-out loss did not fall: {progress.first_loss:.4f} to {loss:.4f}", warning=True))
        self._sample("after", prepared, run)
        self._emit(Working("exporting", 0))
        with new_folder(self._folder.model) as folder:
            likeness = write_model(
                folder, run.model, config.model, corpus.tokenizer_for_export(), corpus.stop_tokens(), run.probes
            )
            del run
            gc.collect()
            difference = confirm_export(folder, config.model, likeness, self._emit)
        definition = define(config, corpus, progress.step)
        self._folder.conclude("done", progress.step, exported_step=step, eval_loss=loss, definition=definition)
        self._emit(
            Note(f"done: {self._folder.model} holds step {step}; reloaded, its loss differs by {difference:.0e}")
        )

    def _sample(self, when: str, prepared: Prepared, run: Assembled) -> None:
        if not run.config.train.sample_prompts:
            return
        model, corpus = run.model.eval(), prepared.corpus
        tokenizer = corpus.tokenizer_for_export()
        with model.unpacked():
            for prompt in run.config.train.sample_prompts:
                ids = prompt_ids(tokenizer, prompt, run.config.data)
                new = answer(
                    model.network, model.architecture, model.hardware, ids, corpus.stop_tokens(), SAMPLE_TOKENS
                )
                self._emit(Sampled(when, prompt, answer_text(tokenizer, new)))


@contextmanager
def _memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an error type for it.
        said = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
        if not (said or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise Diagnosis(
            "out-of-memory",
            "the device ran out of memory",
            saw=describe(error),
            help="lower train.micro_batch_tokens or set train.recompute to true: neither changes the result\n"
            "failing that, lower data.max_length, or use an adapter with model.quantize",
        ) from error
