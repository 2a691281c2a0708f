"""`surefit export`: a run's model as a folder of its own, or as a GGUF file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from surefit.checkpoint.atomic import cannot_write, flush, put_in_place
from surefit.checkpoint.merge_lora import merge
from surefit.commands.export_scratch import scratch_in
from surefit.commands.model_card import model_card
from surefit.commands.model_files import files_to_publish
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.models.prompts import takes_turns
from surefit.models.saved_model import is_adapter, stored_architecture, tokenizer_of
from surefit.training.trained_model import TrainedModel


def export(finished: TrainedModel, destination: Path, merged: bool, precision: str | None, emit: Emit) -> None:
    source, is_gguf = Path(finished.name), destination.suffix.lower() == ".gguf"
    if not source.is_dir():
        raise Diagnosis("model-not-found", f"there is no run at {finished.name}")
    _require_free(destination)
    if source.resolve() in destination.resolve().parents:
        raise Diagnosis("output-in-use", f"{destination} lies inside the model that it would hold")
    if is_gguf:
        _to_gguf(finished, destination, precision or "fp16", emit)
        return
    merged = merged and is_adapter(source)
    if precision not in (None, "fp32") and not merged:
        raise Diagnosis("cannot-merge", "--precision applies only when an adapter is merged, or to a GGUF file")
    with _new_export(destination.resolve()) as folder:
        if merged:
            _merge(finished, folder, precision or "fp32", emit)
        else:
            for name in files_to_publish(source, emit):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, folder / name)
            if is_adapter(source):
                emit(Note("this is an adapter, which needs its base model; --merge makes one that does not"))
        if finished.run and finished.config:
            architecture = stored_architecture(finished.name, finished.weights)
            has_turns = takes_turns(tokenizer_of(finished.name, finished.weights), finished.config.data)
            card = model_card(finished.run, finished.config, architecture, is_adapter(folder), has_turns)
            (folder / "README.md").write_text(card, encoding="utf-8")


def _require_free(destination: Path) -> None:
    is_empty_folder = destination.suffix.lower() != ".gguf" and destination.is_dir() and not any(destination.iterdir())
    if os.path.lexists(destination) and not is_empty_folder:
        raise Diagnosis("output-in-use", f"{destination} exists already", help="give a new name")


@contextmanager
def _new_export(destination: Path) -> Iterator[Path]:
    try:
        with scratch_in(destination.parent) as scratch:
            (folder := scratch / "export").mkdir()
            yield folder
            _require_free(destination)
            put_in_place(folder, destination)
    except (OSError, SafetensorError) as error:
        raise cannot_write(destination, error) from error


def _merge(finished: TrainedModel, folder: Path, precision: str, emit: Emit) -> None:
    difference = merge(Path(finished.name), folder, finished.weights, precision, emit)
    emit(Note(f"merged; reloaded, its loss differs from that of base and adapter by {difference:.0e}"))


def _to_gguf(finished: TrainedModel, destination: Path, precision: str, emit: Emit) -> None:
    from surefit.checkpoint.gguf_file import require_convertible, write_gguf

    name, weights = finished.name, finished.weights
    require_convertible(stored_architecture(name, weights), tokenizer_of(name, weights), is_adapter(name))
    try:
        with scratch_in(destination.parent) as scratch:
            folder = Path(scratch, "merged") if is_adapter(name) else Path(name)
            if is_adapter(name):
                _merge(finished, folder, "fp32", emit)
            write_gguf(folder, partial := Path(scratch, "model.gguf"), destination.stem, precision)
            flush(partial)
            _require_free(destination)
            partial.rename(destination)
    except OSError as error:
        raise cannot_write(destination, error) from error
