"""Files and folders that appear whole or not at all."""

import mmap
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from surefit.diagnoses import Diagnosis, describe
from surefit.events.pulse import pulse

BYTES_FLUSHED_AT_ONCE = 1 << 25


def cannot_write(path: Path, error: Exception, needed: int = 0) -> Diagnosis:
    saw = describe(error) + (f"\nthe file needs {needed:,} bytes" if needed else "")
    hint = "make room or mend the permissions, then run the same command again"
    return Diagnosis("cannot-write", f"cannot write {path}", saw=saw, help=hint)


def scratch_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def new_folder(path: Path, lasting: bool = True) -> Iterator[Path]:
    """Yields a scratch folder that takes the place of `path` if the block ends well.

    Unless it is to be `lasting`, nobody waits for the disk.
    """
    partial = scratch_for(path)
    try:
        remove(partial)
        partial.mkdir(parents=True)
        yield partial
        for file in partial.rglob("*"):
            if lasting and file.is_file():
                file.chmod(partial.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read
                flush(file)
        remove(path)
        partial.rename(path)
        flush(path.parent)
    except (OSError, SafetensorError) as error:
        raise cannot_write(path, error) from error
    finally:
        if partial.exists():
            shutil.rmtree(partial)


def remove(folder: Path) -> None:
    """Renames first, so that a kill leaves no half of a folder under its name."""
    discarded = folder.with_name(f".{folder.name.lstrip('.')}.discarded")
    if discarded.exists():
        shutil.rmtree(discarded)
    if folder.exists():
        for file in folder.rename(discarded).glob("*.safetensors"):
            file.unlink()
            pulse.tick()
        shutil.rmtree(discarded)


def write_text(path: Path, text: str, makes_folder: bool = False) -> None:
    partial = scratch_for(path.with_name(f"{path.name}.{uuid.uuid4().hex}"))  # several machines may write a verdict
    try:
        if makes_folder:
            path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise cannot_write(path, error) from error


def flush(path: Path) -> None:
    """A large file goes in parts, so that a slow disk shows as progress."""
    if os.name != "posix":
        return
    if (size := path.stat().st_size) > BYTES_FLUSHED_AT_ONCE and (mapped := _mapped(path)):
        with mapped:
            for start in range(0, size, BYTES_FLUSHED_AT_ONCE):
                mapped.flush(start, min(BYTES_FLUSHED_AT_ONCE, size - start))
                pulse.tick()
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _mapped(path: Path) -> mmap.mmap | None:
    """None on a file system that cannot do it, such as a mounted bucket. The file is then flushed in one go."""
    try:
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)
    except OSError:
        return None
