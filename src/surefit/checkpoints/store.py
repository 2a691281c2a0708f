"""The checkpoints of one run. docs/runs.md describes the format."""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file, save_file
from torch import Tensor

from surefit.checkpoints.atomic import new_folder, remove
from surefit.diagnoses import Diagnosis, describe
from surefit.events import Emit, Note

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
TENSORS = "state.safetensors"


@dataclass
class State:
    """Whole tensors under the model's own names, and plain values: nothing says how the work was laid out."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, part: Self) -> Self:
        self.tensors |= {f"{name}/{key}": tensor for key, tensor in part.tensors.items()}
        self.values |= {f"{name}/{key}": value for key, value in part.values.items()}
        return self

    def part(self, name: str) -> Self:
        def inside(entries: dict[str, Any]) -> dict[str, Any]:
            return {key[len(name) + 1 :]: value for key, value in entries.items() if key.startswith(f"{name}/")}

        return type(self)(inside(self.tensors), inside(self.values))


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    run: dict[str, Any]  # what the trainer recorded about the run
    values: dict[str, Any]
    files: list[str]

    def state(self) -> State:
        tensors = {name: tensor for file in self.files for name, tensor in load_file(self.folder / file).items()}
        return State(tensors, self.values)


class Damaged(Exception):
    pass


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self._folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, step: int, state: State, run: dict[str, Any]) -> Path:
        with new_folder(self._path(step)) as folder:
            save_file({name: tensor.detach().contiguous() for name, tensor in state.tensors.items()}, folder / TENSORS)
            files = {TENSORS: _stamp(folder / TENSORS)}
            manifest = {
                "format_version": FORMAT_VERSION,
                "step": step,
                "files": files,
                "run": run,
                "values": state.values,
            }
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        return self._path(step)

    def prune(self, newest: int, keep: int, also: int | None) -> None:
        """Checkpoints beyond `newest` are damaged ones that the run has fallen back from."""
        sound = [step for step in self.steps() if step <= newest]
        for step in sound[:-keep]:
            if step != also:
                remove(self._path(step))
        for leftover in self._folder.glob(".step-*"):
            shutil.rmtree(leftover)

    def latest(self, emit: Emit) -> Checkpoint | None:
        reasons = []
        for step in reversed(self.steps()):
            try:
                return self._open(step)
            except Damaged as error:
                reasons.append(f"{self._path(step)} is damaged: {error}")
                emit(Note(reasons[-1], warning=True))
        if reasons:
            hint = "restore one from a backup, or start again in another output"
            raise Diagnosis("bad-checkpoint", "no checkpoint of this run is whole", saw="\n".join(reasons), help=hint)
        return None

    def at(self, step: int) -> Checkpoint:
        try:
            return self._open(step)
        except Damaged as error:
            raise Diagnosis("bad-checkpoint", f"{self._path(step)} is damaged or gone", saw=str(error)) from error

    def _open(self, step: int) -> Checkpoint:
        folder = self._path(step)
        try:
            manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            if manifest["format_version"] > FORMAT_VERSION:
                message = (
                    f"{folder} has format {manifest['format_version']}, and this surefit reads up to {FORMAT_VERSION}"
                )
                raise Diagnosis("bad-checkpoint", message, help="upgrade surefit")
            for name, stamp in manifest["files"].items():
                if _stamp(folder / name) != stamp:
                    raise Damaged(f"{name} is not as it was written")
            return Checkpoint(folder, manifest["step"], manifest["run"], manifest["values"], list(manifest["files"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(describe(error)) from error

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step}"


def _stamp(path: Path) -> dict[str, int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return {"bytes": path.stat().st_size, "crc32": checksum}
