"""Writes files and folders atomically, and never deletes or overwrites a file that a user put there."""

import mmap
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.liveness import liveness
from surefit.data.run_files import CHECKPOINT_FOLDER, OVERRIDING_FILE, RunFiles, content_hash, is_checkpoint_file

BYTES_FLUSHED_AT_ONCE = 1 << 25
SCRATCH = ".surefit-partial"  # surefit owns every hidden path with this suffix, and all inside it


def cannot_write(path: Path, error: Exception, needed: int = 0) -> Diagnosis:
    saw = describe(error) + (f"\nthe file needs {needed:,} bytes" if needed else "")
    hint = "free some disk space or fix the permissions, then run the same command again"
    return Diagnosis("cannot-write", f"cannot write {path}", saw=saw, help=hint)


def scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}{SCRATCH}")


@contextmanager
def new_folder(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch folder that replaces `path` if the block succeeds.

    A user's files in `path` are kept. With `durable` false, nothing is flushed to the disk.
    """
    partial = scratch_for(path)
    try:
        remove(partial)
        partial.mkdir(parents=True)
        yield partial
        put_in_place(partial, path, durable)
    except (OSError, SafetensorError) as error:
        raise cannot_write(path, error) from error
    finally:
        if partial.exists():
            shutil.rmtree(partial)


def put_in_place(folder: Path, path: Path, durable: bool = True) -> None:
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in files if durable else ():
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read
        flush(file)
    finish_replacing(path)
    if run := _run_of_model(path):
        run.add({f"model/{file.relative_to(folder).as_posix()}": content_hash(file) for file in files})
    if path.is_symlink() or path.is_file():
        set_aside(path)
    elif path.exists():
        path.rename(_replaced(path))
    folder.rename(path)
    finish_replacing(path)
    flush(path.parent)


def finish_replacing(path: Path) -> None:
    """Move the user's files from the old folder into `path`, and delete the rest. This also recovers from a kill."""
    earlier = _replaced(path)
    if not earlier.is_dir():
        return
    if not path.exists():
        earlier.rename(path)
        return
    for file in _user_files(earlier, _ownership(path)):
        target = path / file.relative_to(earlier)
        if target.name == "README.md" and _ownership(path)(target, target.relative_to(path).as_posix()):
            target.unlink()  # peft's blank card, which no loader reads
        target.parent.mkdir(parents=True, exist_ok=True)
        would_override = OVERRIDING_FILE.fullmatch(target.name) or target.name == "additional_chat_templates"
        file.rename(kept_name(target) if os.path.lexists(target) or would_override else target)
    _discard(earlier)


def remove(folder: Path) -> None:
    """Delete the files that surefit wrote, and the folder too unless a user's files remain."""
    if folder.is_symlink() or not folder.is_dir():
        return
    is_ours = _ownership(folder)
    if _is_scratch(folder) or not _user_files(folder, is_ours):
        _discard(folder)
        return
    for file in list(folder.rglob("*")):
        if not file.is_symlink() and is_ours(file, file.relative_to(folder).as_posix()):
            file.unlink()
            liveness.tick()


def clear_unfinished_saves(folder: Path) -> None:
    for replaced in folder.glob(".step-*.surefit-replaced"):
        finish_replacing(folder / replaced.name.split(".")[1])
    for leftover in folder.glob(f".*{SCRATCH}"):
        remove(leftover)
    for leftover in [*folder.glob(".step-*.partial"), *folder.glob(".step-*.discarded")]:  # from format-1 runs
        name = folder / leftover.name.split(".")[1]
        if (files := list(leftover.glob("*"))) and all(is_checkpoint_file(name / file.name) for file in files):
            remove(leftover.rename(scratch_for(name)))


def set_aside(path: Path) -> None:
    """Rename a user's file to NAME.kept, so that surefit can write under its name."""
    if os.path.lexists(path):
        path.rename(kept_name(path))


def kept_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.kept" + f"-{number}" * bool(number)) for number in count())
    return next(name for name in names if not os.path.lexists(name))


def _discard(folder: Path) -> None:
    """Rename the folder before deleting it, so that a kill cannot leave half of it under its name."""
    if not _is_scratch(folder):
        discarded = scratch_for(folder.with_name(f"{folder.name.lstrip('.')}.discarded"))
        remove(discarded)
        folder = folder.rename(discarded)
    for file in folder.glob("*.safetensors"):
        file.unlink()
        liveness.tick()
    shutil.rmtree(folder)


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}.surefit-replaced")


def _is_scratch(path: Path) -> bool:
    return any(part.startswith(".") and part.endswith(SCRATCH) for part in path.parts)


def _run_of_model(path: Path) -> RunFiles | None:
    return run if path.name == "model" and (run := RunFiles(path.parent)).has_begun else None


def _ownership(folder: Path) -> Callable[[Path, str], bool]:
    """Return a test of whether a file is the one that we wrote under a name inside this folder."""
    if _is_scratch(folder):
        return lambda file, name: file.is_file()
    if run := _run_of_model(folder):
        return lambda file, name: run.owns(folder / name, found_at=file)
    is_checkpoint = bool(CHECKPOINT_FOLDER.fullmatch(folder.name))
    return lambda file, name: is_checkpoint and file.is_file() and is_checkpoint_file(folder / name)


def _user_files(folder: Path, is_ours: Callable[[Path, str], bool], inside: str = "") -> list[Path]:
    """List the user's files. A subfolder that holds none of surefit's files is listed as one entry."""
    found = []
    for path in sorted((folder / inside).iterdir()):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or not path.is_dir():
            found += [path] * (path.is_symlink() or not is_ours(path, name))
        elif any(is_ours(file, f"{name}/{file.name}") for file in path.glob("*")):
            found += _user_files(folder, is_ours, name)
        else:
            found.append(path)
    return found


def write_recorded(run: RunFiles, path: Path, text: str) -> None:
    """Write a file of a run, and keep under another name whatever a user has put in its place."""
    _take_ownership(run, path, text.encode())
    write_text(path, text)


def copy_recorded(run: RunFiles, path: Path, original: Path) -> None:
    _take_ownership(run, path, original)
    with atomic_file(path) as partial:
        shutil.copyfile(original, partial)


def _take_ownership(run: RunFiles, path: Path, content: Path | bytes) -> None:
    """Set aside any file of the user's at `path`, and record that surefit owns what is about to be written."""
    try:
        if not run.owns(path):
            set_aside(path)
        run.add({path.name: content_hash(content)})
    except OSError as error:
        raise cannot_write(path, error) from error


def write_text(path: Path, text: str, makes_folder: bool = False) -> None:
    with atomic_file(path) as partial:
        if makes_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(text.encode())


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    partial = scratch_for(path.with_name(f"{path.name}.{uuid.uuid4().hex}"))  # several machines may write at once
    try:
        yield partial
        flush(partial)
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        if partial.exists():
            partial.unlink()


def flush(path: Path) -> None:
    """Sync a file or folder to the disk. A large file goes in parts, so that the watchdog sees a slow disk progress."""
    if os.name != "posix":
        return
    if (size := path.stat().st_size) > BYTES_FLUSHED_AT_ONCE and (mapped := _mapped(path)):
        with mapped:
            for start in range(0, size, BYTES_FLUSHED_AT_ONCE):
                mapped.flush(start, min(BYTES_FLUSHED_AT_ONCE, size - start))
                liveness.tick()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _mapped(path: Path) -> mmap.mmap | None:
    """Return None on a file system without mmap, such as a mounted bucket."""
    try:
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)
    except OSError:
        return None
