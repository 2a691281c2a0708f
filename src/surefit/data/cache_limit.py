"""Keeps the cache within its size, by removing what was used longest ago."""

import os
import re
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from surefit.core.diagnoses import Diagnosis
from surefit.data.run_files import DATASET_FILE

USUAL_GIGABYTES = 20.0
ABANDONED_AFTER_SECONDS = 24 * 3600
# Only what has these names is ours: the cache's folder may hold other things.
TABLE = re.compile(r"[0-9a-f]{32}")
PARTIAL = re.compile(r"partial-\w{8}")


def trim(folder: Path) -> None:
    """What was used in the last day stays, since a run may have it open from another machine."""
    old, limit = time.time() - ABANDONED_AFTER_SECONDS, _limit()
    tables = [each for each in folder.iterdir() if TABLE.fullmatch(each.name) and (each / "tokens.bin").is_file()]
    datasets = [each for each in folder.glob("datasets/*") if DATASET_FILE.fullmatch(each.name)]
    partials = [each.parent for each in folder.glob("*/table/tokens.bin") if PARTIAL.fullmatch(each.parent.parent.name)]
    with suppress(FileNotFoundError):  # another run is trimming
        for partial in (each for each in partials if _used(each) < old):
            shutil.rmtree(partial.parent)
        sizes = {each: _size(each) for each in sorted(tables + datasets, key=_used)}
        excess = sum(sizes.values()) - limit
        for entry, size in sizes.items():
            if excess > 0 and _used(entry) < old:
                _remove(entry)
                excess -= size


def _limit() -> float:
    given = os.environ.get("SUREFIT_CACHE_GB") or USUAL_GIGABYTES
    try:
        return float(given) * 1e9
    except ValueError as error:
        raise Diagnosis("bad-environment", f"SUREFIT_CACHE_GB should be a number, and is {given!r}") from error


def _files(entry: Path) -> list[Path]:
    return list(entry.iterdir()) if entry.is_dir() else [entry]


def _used(entry: Path) -> float:
    return max(each.stat().st_mtime for each in [entry, *_files(entry)])


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in _files(entry))


def _remove(entry: Path) -> None:
    """A table is renamed first, so that a kill leaves no half of it under its name."""
    if entry.is_file():
        entry.unlink()
        return
    (scratch := entry.with_name(f"partial-{uuid.uuid4().hex[:8]}")).mkdir()
    entry.rename(scratch / "table")
    shutil.rmtree(scratch)
