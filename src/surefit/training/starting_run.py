"""Lets `model.name` be the folder of an earlier run, whose model or adapter the new run continues."""

import json
import os
import shlex
from pathlib import Path

from surefit.config import Draft
from surefit.core.diagnoses import Diagnosis
from surefit.training.run_folder import RunFolder

NAME = "model", "name"
NOT_INHERITED = {"name", "tokenizer", "init", "trainable", "frozen", "trust_remote_code"}


def starting_run(name: object) -> RunFolder | None:
    """Return the run that this names, or whose adapter it names. A run with stages stands for its last one."""
    if not isinstance(name, str | os.PathLike) or not os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112
        return None
    path = Path(name).expanduser()
    if (path / "checkpoint.json").is_file():
        hint = f"name what this writes: surefit export {shlex.quote(str(path))} FOLDER --merge"
        raise Diagnosis("bad-config", f"{path} is a checkpoint, and a new run starts from a model", help=hint)
    if path.name == "model" and (path / "adapter_config.json").is_file():
        path = path.parent
    run = RunFolder(path / RunFolder(path).summary().get("stage", ""))
    return run if run.holds_run and not (run.path / "config.json").is_file() else None


def with_starting_run(draft: Draft) -> Draft:
    """Put the run's model in its place. For an adapter that is its base, with `adapter.init_from` and its tokenizer."""
    if not (run := starting_run(draft.at(NAME))):
        return draft
    draft, place, quoted = draft.overridden([]), draft.place(NAME), shlex.quote(str(run.path))

    def refusal(message: str, hint: str) -> Diagnosis:
        return Diagnosis("bad-config", message, at=place, help=hint)

    output = RunFolder(Path(str(draft.at(("output",)))).expanduser().resolve())
    if output.path in (run.path.resolve(), run.path.resolve().parent) and output.holds_run:
        raise refusal(f"{run.path} is both the model to start from and the output", "set output to a new folder")
    if run.summary().get("status") != "done":
        hint = f"finish it, or name what this writes: surefit export {quoted} FOLDER --merge"
        raise refusal(f"{run.path} is not done, so it has no model to start from", hint)
    earlier = run.config()
    if not earlier.adapter:
        draft.put(NAME, str(run.model), place)
        return draft
    if draft.at(("adapter",)) is None or draft.at(("adapter", "init_from")) not in (None, str(run.model)):
        hint = f"to continue it, set adapter.type to {earlier.adapter.type}, with no adapter.init_from"
        hint += f"\nto train every weight, name what this writes: surefit export {quoted} FOLDER --merge"
        raise refusal(f"{run.path} trained an adapter, and this config does not continue it", hint)
    settings = earlier.model.model_dump(exclude_defaults=True, exclude=NOT_INHERITED)
    for key, value in (settings | {"tokenizer": str(run.model)}).items():  # That tokenizer has the run's template.
        if draft.at(("model", key)) is None:
            draft.put(("model", key), value, place)
    stored = run.model / "adapter_config.json"  # It has the base's absolute path, or its new one if it has moved.
    base = json.loads(stored.read_bytes())["base_model_name_or_path"] if stored.is_file() else earlier.model.name
    draft.put(NAME, base, place)
    draft.put(("adapter", "init_from"), str(run.model), place)
    if isinstance(draft.values["adapter"], dict):
        draft.values["adapter"].pop("init_text", None)
    return draft
