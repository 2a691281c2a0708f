"""Writes rows to a file that the user has named, which must be new, and is complete or absent."""

import os
from collections.abc import Callable
from pathlib import Path

from surefit.checkpoint.atomic import atomic_file
from surefit.core.diagnoses import Diagnosis
from surefit.data.writers import Rows, writer_for


def require_new_file(path: Path) -> None:
    writer_for(path)
    if os.path.lexists(path):
        raise Diagnosis("output-in-use", f"{path} already exists", help="remove it, or give a new name")


def write_new_file(path: Path, write: Callable[[Path], None]) -> None:
    require_new_file(path)
    with atomic_file(path) as unfinished:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(unfinished)


def write_rows(path: Path, rows: Rows) -> None:
    write_new_file(path, lambda unfinished: writer_for(path)(unfinished, rows))
