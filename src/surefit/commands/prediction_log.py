"""Keeps the predictions for a file as they are made, so that an interrupted command goes on where it stopped."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from surefit.checkpoint.atomic import scratch_for
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note

CHUNK_ROWS = 1024  # Rows are sorted by length within a chunk, and the log has the chunks in order.


class Prediction(NamedTuple):
    row: int
    text: str
    is_cut: bool = False
    failure: str = ""  # why the row has no prediction


class PredictionLog:
    """The first line is a digest of the rows, the model and the settings. Each further line is one `Prediction`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0

    @classmethod
    @contextmanager
    def beside(cls, destination: Path, digest: str, emit: Emit) -> Iterator["PredictionLog"]:
        """The log is removed if the block succeeds. Its name has no suffix, so that another format can use it."""
        log = cls(scratch_for(destination.with_suffix(".predictions")))
        lock = scratch_for(destination.with_suffix(".lock"))
        try:
            with FileLock(lock, timeout=0):
                try:
                    log._open(digest, emit)
                    yield log
                    log.path.unlink()
                finally:
                    lock.unlink(missing_ok=True)
                    if not log.count:
                        log.path.unlink(missing_ok=True)
        except Timeout as error:
            raise Diagnosis("output-in-use", f"another command is writing {destination}", help="wait for it") from error

    def add(self, predictions: list[Prediction]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(each) + "\n" for each in predictions)
        self.count += len(predictions)

    def rows_of_open_chunk(self) -> set[int]:
        """Return the rows that are done, of the chunk in which the log ends."""
        return {each.row for each in islice(self._unsorted(), self.count - self.count % CHUNK_ROWS, None)}

    def __iter__(self) -> Iterator[Prediction]:
        remaining = self._unsorted()
        while chunk := sorted(islice(remaining, CHUNK_ROWS)):
            yield from chunk

    def _unsorted(self) -> Iterator[Prediction]:
        with self.path.open("rb") as file:
            yield from (Prediction(*json.loads(line)) for line in islice(file, 1, None))

    def _open(self, digest: str, emit: Emit) -> None:
        header = f"{digest}\n".encode()
        with self.path.open("a+b") as file:
            file.seek(0)
            if (first := file.readline()) != header:
                if first:
                    emit(Note("the rows, the model or the settings have changed, so the predictions start again"))
                file.truncate(0)
                file.write(header)
                return
            size = len(header)
            for line in file:
                if not line.endswith(b"]\n") or b"\0" in line:  # A kill or a power cut left it unfinished.
                    break
                self.count, size = self.count + 1, size + len(line)
            os.truncate(self.path, size)
