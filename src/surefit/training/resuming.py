"""What an output folder already holds: a run that is done, one to go on with, or nothing."""

from surefit.checkpoints.store import Checkpoint, CheckpointStore
from surefit.data.steps import digest_of
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note
from surefit.training.assembling import Assembled
from surefit.training.definition import has_same_end, refuse_changes
from surefit.training.folder import RunFolder
from surefit.training.preparing import Prepared
from surefit.training.progress import Progress


def is_done(folder: RunFolder, prepared: Prepared, emit: Emit) -> bool:
    earlier = folder.summary()
    if "stage" in earlier and folder.holds_run:
        hint = "set output to a new folder, or to that of one stage"
        raise Diagnosis("output-in-use", f"{folder.path} holds the stages of another config", help=hint)
    if earlier.get("status") != "done":
        return False
    refuse_changes(earlier["definition"], prepared.config, prepared.corpus, earlier["step"])
    done = folder.model.is_dir() and has_same_end(earlier["definition"], prepared.config, prepared.corpus)
    if done:
        emit(Note(f"{folder.path} is already done, at step {earlier['step']}"))
    return done


def place_to_resume(
    folder: RunFolder, store: CheckpointStore, prepared: Prepared, emit: Emit
) -> tuple[Checkpoint | None, Progress]:
    checkpoint, corpus = store.latest(emit), prepared.corpus
    if checkpoint is None:
        if folder.model.exists():
            message = f"{folder.path} holds a finished model and no checkpoint to go on from"
            raise Diagnosis("bad-checkpoint", message, help="start a run from that model, in another output")
        return None, Progress()
    definition = checkpoint.run["definition"]
    refuse_changes(definition, prepared.config, corpus, checkpoint.step)
    if checkpoint.step > corpus.steps.total:
        message = f"{folder.path} has reached step {checkpoint.step}, past the {corpus.steps.total} now asked for"
        raise Diagnosis("run-changed", message, help="ask for at least that many steps, or set output to a new folder")
    progress = Progress(**checkpoint.run["progress"])
    best_is_lost = prepared.config.train.keep_best and progress.best_step not in [None, *store.steps()]
    if definition["eval_data"] != digest_of(corpus.held_out) or best_is_lost:
        emit(Note("earlier evaluations no longer count: their data has changed, or the best was not kept", True))
        progress = Progress(checkpoint.step, progress.opening_loss)
    emit(Note(f"resuming from {checkpoint.folder}"))
    return checkpoint, progress


def refuse_other_base(checkpoint: Checkpoint | None, run: Assembled) -> None:
    if checkpoint and checkpoint.run["frozen_weights"] != run.frozen_weights:
        message = f"the weights of {run.config.model.name} are not those that this run began from"
        raise Diagnosis("run-changed", message, help="restore them, or set output to a new folder")
