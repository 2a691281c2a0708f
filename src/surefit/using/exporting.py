"""`surefit export`: a run's model as a folder of its own, or as a GGUF file."""

import shutil
import tempfile
from pathlib import Path

from surefit.checkpoints.atomic import cannot_write, new_folder
from surefit.checkpoints.merging import merge
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note
from surefit.models.generation import takes_turns
from surefit.models.trained import is_adapter, stored_architecture, tokenizer_of
from surefit.training.finished import Finished
from surefit.using.card import model_card


def export(finished: Finished, destination: Path, merged: bool, precision: str | None, emit: Emit) -> None:
    source, is_gguf = Path(finished.name), destination.suffix.lower() == ".gguf"
    if not source.is_dir():
        raise Diagnosis("model-not-found", f"there is no run at {finished.name}")
    if destination.exists() and (is_gguf or destination.is_file() or any(destination.iterdir())):
        raise Diagnosis("output-in-use", f"{destination} exists already", help="give a new name")
    if source.resolve() in destination.resolve().parents:
        raise Diagnosis("output-in-use", f"{destination} lies inside the model that it would hold")
    if is_gguf:
        _to_gguf(finished, destination, precision or "fp16", emit)
        return
    merged = merged and is_adapter(source)
    if precision not in (None, "fp32") and not merged:
        raise Diagnosis("cannot-merge", "--precision applies only when an adapter is merged, or to a GGUF file")
    with new_folder(destination.resolve()) as folder:
        if merged:
            _merge(finished, folder, precision or "fp32", emit)
        else:
            shutil.copytree(source, folder, dirs_exist_ok=True)
            if is_adapter(source):
                emit(Note("this is an adapter, which needs its base model; --merge makes one that does not"))
        if finished.run and finished.config:
            architecture = stored_architecture(finished.name, finished.weights)
            has_turns = takes_turns(tokenizer_of(finished.name, finished.weights), finished.config.data)
            card = model_card(finished.run, finished.config, architecture, is_adapter(folder), has_turns)
            (folder / "README.md").write_text(card, encoding="utf-8")


def _merge(finished: Finished, folder: Path, precision: str, emit: Emit) -> None:
    difference = merge(Path(finished.name), folder, finished.weights, precision, emit)
    emit(Note(f"merged; reloaded, its loss differs from that of base and adapter by {difference:.0e}"))


def _to_gguf(finished: Finished, destination: Path, precision: str, emit: Emit) -> None:
    from surefit.checkpoints.gguf_file import require_convertible, write_gguf

    name, weights = finished.name, finished.weights
    require_convertible(stored_architecture(name, weights), tokenizer_of(name, weights), is_adapter(name))
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as scratch:
            folder = Path(scratch, "merged") if is_adapter(name) else Path(name)
            if is_adapter(name):
                _merge(finished, folder, "fp32", emit)
            write_gguf(folder, partial := Path(scratch, "model.gguf"), destination.stem, precision)
            partial.rename(destination)
    except OSError as error:
        raise cannot_write(destination, error) from error
