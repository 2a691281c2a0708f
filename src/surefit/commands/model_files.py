"""Chooses the files of a folder that make up the model. Nothing else is exported or pushed."""

import json
import re
from pathlib import Path
from typing import Any

from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.events import Emit, Note
from surefit.data.run_files import MODEL_FILE, RunFiles, model_files
from surefit.models.weight_files import require_weights

CARD = "README.md"
LEGAL = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)(\.md|\.txt)?", re.IGNORECASE)
OLDER_WEIGHTS = re.compile(r"(pytorch|adapter)_model(-\d+-of-\d+)?\.bin|pytorch_model\.bin\.index\.json")
MAX_LISTED = 8


def files_to_publish(folder: Path, emit: Emit) -> list[str]:
    """Return the model's relative paths, and report what is left out. A README counts only outside a run folder."""
    names, present = set(model_files(folder)), sorted(path.name for path in folder.iterdir())
    names |= {name for name in present if LEGAL.fullmatch(name) or OLDER_WEIGHTS.fullmatch(name)}
    if not any(map(OLDER_WEIGHTS.fullmatch, names)):
        require_weights(folder)
    names |= _named_in_configs(folder)
    run = RunFiles(folder.resolve().parent)
    if folder.resolve().name == "model" and run.has_begun:
        names |= {name.removeprefix("model/") for name in run.names() if name.startswith("model/")}
        names.discard(CARD)
        present = [name for name in present if not (name == CARD and run.owns(run.folder / "model" / CARD))]
    else:
        names.add(CARD)
    names = {name for name in names if (folder / name).is_file()}
    if others := [name for name in present if name not in {each.partition("/")[0] for each in names}]:
        more = f" and {len(others) - MAX_LISTED} more" * (len(others) > MAX_LISTED)
        emit(Note(f"these files are not part of the model, and are left out: {', '.join(others[:MAX_LISTED])}{more}"))
    return sorted(names)


def is_model_file(name: str) -> bool:
    """Tell whether `transformers` or `peft` would read a file of this name as a part of the model."""
    return bool(MODEL_FILE.fullmatch(name) or OLDER_WEIGHTS.fullmatch(name))


def _named_in_configs(folder: Path) -> set[str]:
    """Return the shards that the index lists, and the model's own code with the modules that it imports."""
    shards = _read(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    maps = [_read(path).get("auto_map") for path in folder.glob("*config.json") if path.name in model_files(folder)]
    waiting, modules = re.findall(r'"(\w+)\.\w+"', json.dumps(maps)), set[str]()
    while waiting:
        if (path := folder / f"{waiting.pop()}.py").name not in modules and path.is_file():
            modules.add(path.name)
            code = path.read_text(encoding="utf-8", errors="replace")
            waiting += re.findall(r"^\s*from\s+\.(?:\s+import\s+)?(\w+)", code, re.MULTILINE)
    return modules | {name for name in shards if re.fullmatch(r"[^/\\]+\.safetensors", name)}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise Diagnosis("model-not-found", f"cannot read {path}", saw=describe(error)) from error
