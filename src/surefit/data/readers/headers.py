"""Finds the row that names a table's columns, where none of the names is a known one."""

import re
from collections import Counter

from surefit.core.diagnoses import Diagnosis

HEADER_WITHIN_ROWS = 20
ROWS_COMPARED = 200  # with a row that may be the header

Table = list[list[str]]


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_among_rows(at: int, rows: Table) -> bool:
    """Tell a row of data from a header, where it has a label such as `text` that is also a column's name."""
    row = [cell.strip() for cell in rows[at]]
    others = [cells for other in rows if (cells := [cell.strip() for cell in other]) != row]
    repeats = any(cell in _column(others, number) for number, cell in enumerate(row) if cell)
    is_below_rows = any(filled(other) >= filled(row) > 1 for other in rows[:at])
    return (repeats and is_below_rows) or ((repeats or is_below_rows) and not all(map(_is_name, filter(None, row))))


def likely_header(rows: Table, name: str) -> int | None:
    """Return its index, or None if the table begins with a row of data."""
    used = [at for at, row in enumerate(rows) if filled(row)]
    if not used:
        return 0
    rows = [[cell.strip() for cell in row] for row in rows]
    widths = Counter(filled(rows[at]) for at in used)
    usual = max(widths, key=lambda width: (widths[width], width))
    # A title is narrower than the table. So is a header whose first column has no name, by one cell.
    wide = [at for at in used if filled(rows[at]) + (usual > 2 and not rows[at][0]) >= max(usual, min(2, max(widths)))]
    header, *below = wide
    if header >= HEADER_WITHIN_ROWS or any(_could_name(rows[at], rows[header]) for at in used if at < header):
        header = next(at for at in used if filled(rows[at]) >= min(2, usual))
        below = [at for at in used if at > header]
    while (
        len(below) > 1 and header < HEADER_WITHIN_ROWS and _stands_out(rows[below[0]], [rows[at] for at in below[1:]])
    ):
        is_apart = not all(map(filled, rows[header : below[0]]))
        if is_apart or _wordiness(rows[header]) > _wordiness(rows[below[0]]):
            header = below.pop(0)
        elif len(below) > 4 and _wordiness(rows[header]) == _wordiness(rows[below[0]]):
            raise Diagnosis(
                "ambiguous-data",
                f"either of two rows of {name} could be the header",
                saw="\n".join(f"{at + 1}: {', '.join(rows[at])[:100]}" for at in (header, below[0])),
                help=f"add data.header_row={header + 1} or data.header_row={below[0] + 1}",
            )
        else:
            break
    return None if _is_data(rows[header], [rows[at] for at in below]) else header


def _is_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and any(map(str.isalpha, cell)) and cell[-1] not in ".?!:。？！"  # noqa: RUF001


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d", cell))


def _could_name(narrow: list[str], wide: list[str]) -> bool:
    """A header is narrower than rows that have stray cells, and then it looks more like one than they do."""
    return (
        filled(narrow) > 1 and all(map(_is_name, filter(None, narrow))) and not all(map(_is_name, filter(None, wide)))
    )


def _wordiness(row: list[str]) -> tuple[bool, bool]:
    """A title has dates and phrases, where a header has single words."""
    cells = list(filter(None, row))
    is_dated = any(not _is_name(cell) or re.search(r"\b\d", cell) for cell in cells)
    return is_dated, any(len(cell.split()) > 1 for cell in cells)


def _column(rows: Table, at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and row[at]]


def _stands_out(row: list[str], below: Table) -> bool:
    """Its cells are names that no row below repeats, over columns of sentences, of numbers or of a few labels."""
    columns = [(cell, _column(below, at)) for at, cell in enumerate(row) if cell]
    return all(
        _is_name(cell)
        and cell not in column
        and (
            5 * sum(map(_is_name, column)) <= len(column)
            or 2 * len(set(column)) <= len(column)
            or _is_word(cell, column)
        )
        for cell, column in columns
    )


def _is_word(cell: str, column: list[str]) -> bool:
    """One word, over phrases."""
    return len(cell.split()) == 1 and all(len(other.split()) > 1 for other in column)


def _is_data(row: list[str], below: Table) -> bool:
    below = [other for other in below if other != row]
    cells = [(cell, _column(below, at)) for at, cell in enumerate(row) if cell]
    if not below or (all(_is_name(cell) for cell, _ in cells) and sum(c in column for c, column in cells) == 0):
        return False
    if [cell for cell, _ in cells] == [str(number) for number in range(len(cells))]:
        return False  # pandas numbers the columns that have no names
    is_alike = any(
        column.count(cell) > 1 or (_is_number(cell) and all(map(_is_number, column))) for cell, column in cells
    )
    return (
        is_alike
        or any(cell[-1] in ".!。" and len(cell.split()) > 2 for cell, _ in cells)
        or not any(_is_name(cell) for cell, _ in cells)
    )
