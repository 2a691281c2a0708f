"""Classifies a table's columns by their values, as prose, labels, numbers or metadata."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from surefit.data.formats.chat_dialects import is_turn
from surefit.data.formats.columns import is_metadata, words_of
from surefit.data.formats.detect import look_up
from surefit.data.formats.records import BOOLEAN_SCORES
from surefit.data.formats.values import ClassLabel, is_empty, unpacked
from surefit.data.readers.rows import columns_of

Rows = list[dict[str, Any]]

MAX_CLASSES = 200
LONGEST_LABEL = 60  # characters, on average
SHORTEST_PROSE = 15


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[Any]  # one for each row

    @cached_property
    def texts(self) -> list[str]:
        """Return the non-empty cells as text."""
        cells = (cell for cell in self.cells if not is_empty(cell))
        return [cell.name if isinstance(cell, ClassLabel) else str(cell).strip() for cell in cells]

    @cached_property
    def words(self) -> set[str]:
        return set(words_of(self.name.rpartition(".")[2]))

    @cached_property
    def length(self) -> float:
        return sum(map(len, self.texts)) / max(1, len(self.texts))

    @cached_property
    def is_number(self) -> bool:
        """Most cells are enough, so that a stray one is reported as a bad row."""
        return self._mostly(lambda text: bool(re.fullmatch(r"[-+]?[\d.,]*\d(e[-+]?\d+)?", text)))

    @cached_property
    def is_boolean(self) -> bool:
        return self._mostly(lambda text: text.lower() in (*BOOLEAN_SCORES, "0", "1"))

    @cached_property
    def is_label(self) -> bool:
        """A label column has a few short values, which repeat."""
        classes = len(set(self.texts))
        return self.length <= LONGEST_LABEL and 1 < classes <= min(MAX_CLASSES, len(self.texts) / 2)

    @property
    def is_sparse(self) -> bool:
        return 2 * len(self.texts) < len(self.cells)

    @cached_property
    def is_constant(self) -> bool:
        return len(self.texts) > 3 and len(set(self.texts)) == 1

    @cached_property
    def is_prose(self) -> bool:
        has_words = self._mostly(lambda text: " " in text or not text.isascii())  # Chinese, for one, has no spaces
        has_letters = self._mostly(lambda text: 2 * sum(map(str.isalpha, text[:200])) > len(text[:200]))
        is_long = self.length >= SHORTEST_PROSE or not all(map(str.isascii, self.texts))
        return has_words and has_letters and is_long and not (self.is_label or self.is_constant)

    @cached_property
    def is_metadata(self) -> bool:
        return all(is_empty(cell) or is_metadata(self.name, cell) for cell in self.cells)

    @cached_property
    def last_speakers(self) -> set[str]:
        """Return the roles that speak last, if the cells are conversations."""
        turns = [listed[-1] for listed in map(unpacked, self.cells) if isinstance(listed, list) and listed]
        return {str(turn.get("role") or turn.get("from")) for turn in turns if is_turn(turn)}

    def follows_from(self, others: "list[Column]") -> bool:
        """Say whether rows that agree in the `others` always agree in this column."""
        seen: dict[tuple[str, ...], str] = {}
        rows = zip(map(str, self.cells), *(map(str, other.cells) for other in others), strict=True)
        return all(seen.setdefault(tuple(given), cell) == cell for cell, *given in rows)

    def _mostly(self, test: Callable[[str], bool]) -> bool:
        return 2 * sum(map(test, self.texts)) > len(self.texts)


def column(rows: Rows, name: str) -> Column:
    return Column(name, [look_up(row, name) for row in rows])


def profiles(rows: Rows) -> list[Column]:
    """Return the non-empty columns. An object of strings, such as `translation: {en, de}`, gives one for each key."""
    names = []
    for name in columns_of(rows):
        objects = [row[name] for row in rows if isinstance(row.get(name), dict)]
        is_flat = objects and all(isinstance(each, str) for inner in objects for each in inner.values())
        is_whole = len(columns_of(rows)) > 2 or not is_flat or is_metadata(name, objects[0])
        names += [name] if is_whole else [f"{name}.{key}" for key in columns_of(objects)]
    return [found for name in names if (found := column(rows, name)).texts]
