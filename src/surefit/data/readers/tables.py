"""Finds the header of a table and turns the cells under it into rows, for both delimited text and spreadsheets."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from surefit.core.diagnoses import Diagnosis
from surefit.data.readers.rows import ReadOptions, Row
from surefit.data.row_location import BadRow, Place

UNNAMED = "unnamed column "

Cells = tuple[list[str], Place]
HEADER_WITHIN_ROWS = 20
ROWS_COMPARED = 200  # how many rows a possible header is compared with

Table = list[list[str]]


def is_unnamed(column: str) -> bool:
    return column.startswith(UNNAMED)


def named_rows(rows: Iterable[Cells], above: int | None, options: ReadOptions) -> Iterator[Row]:
    """`above` is the number of rows above the header. If it is None, there is no header and columns are numbered."""
    rows = iter(rows)
    options.header_rows.add(0 if above is None else above + 1)
    if above is None:
        for cells, place in rows:
            if filled(cells):
                yield Row({f"column{number}": cell for number, cell in enumerate(cells, 1)}, place)
        return
    titles = list(islice(rows, above))
    for cells, heading in islice(rows, 1):
        header = [name.strip() for name in cells]
        while header and not header[-1]:  # a spreadsheet pads every line to the widest
            header.pop()
        lower = [name.lower() for name in header]
        if twice := [name for name in lower if name and lower.count(name) > 1]:
            raise Diagnosis("ambiguous-data", f"two columns are called {twice[0]!r}", at=str(heading))
        has_known_titles = options.header_row is not None or not all(filled(cells) for cells, _ in titles[-1:])
        message = f"this looks like a row of data, but the header is below it, on {heading.unit} {heading.number}"
        stray = BadRow(message, help=f"if it is a title, add data.header_row={heading.number}")
        wide = (place for cells, place in titles if not has_known_titles and filled(cells) >= max(2, filled(header)))
        named = (Row(_named(header, cells), place) for cells, place in rows if filled(cells))
        yield from chain((Row(stray, place) for place in wide), named)


def _named(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    if filled(cells[len(header) :]):
        message = f"the row has {len(cells)} cells and the header has {len(header)}"
        return BadRow(message, help="name every column, and in a text file put quotes around a cell with the delimiter")
    if [cell.strip() for cell in cells[: len(header)]] == header:
        return BadRow("the row repeats the header", help="remove it")
    numbered = enumerate(zip(header, cells, strict=False), 1)
    return {name or f"{UNNAMED}{number}": cell for number, (name, cell) in numbered if name or cell.strip()}


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_among_rows(at: int, rows: Table) -> bool:
    """Tell whether the row is data that only looks like a header, because it has a label such as `text`."""
    row = [cell.strip() for cell in rows[at]]
    others = [cells for other in rows if (cells := [cell.strip() for cell in other]) != row]
    repeats = any(cell in _column(others, number) for number, cell in enumerate(row) if cell)
    is_below_rows = any(filled(other) >= filled(row) > 1 for other in rows[:at])
    return (repeats and is_below_rows) or ((repeats or is_below_rows) and not _are_names(row))


def likely_header(rows: Table, name: str) -> int | None:
    """Guess the header's index when no column name is known. Return None if the table begins with a row of data."""
    used = [at for at, row in enumerate(rows) if filled(row)]
    if not used:
        return 0
    rows = [[cell.strip() for cell in row] for row in rows]
    widths = Counter(filled(rows[at]) for at in used)
    usual = max(widths, key=lambda width: (widths[width], width))
    # A title is narrower than the table. So is a header whose first column has no name, by one cell.
    wide = [at for at in used if filled(rows[at]) + (usual > 2 and not rows[at][0]) >= max(usual, min(2, max(widths)))]
    header, *below = wide
    if header >= HEADER_WITHIN_ROWS or any(_is_narrow_header(rows[at], rows[header]) for at in used if at < header):
        header = next(at for at in used if filled(rows[at]) >= min(2, usual))
        below = [at for at in used if at > header]
    while (
        len(below) > 1 and header < HEADER_WITHIN_ROWS and _stands_out(rows[below[0]], [rows[at] for at in below[1:]])
    ):
        is_apart = not all(map(filled, rows[header : below[0]]))
        if is_apart or _title_likeness(rows[header]) > _title_likeness(rows[below[0]]):
            header = below.pop(0)
        elif len(below) > 4 and _title_likeness(rows[header]) == _title_likeness(rows[below[0]]):
            saw = "\n".join(f"{at + 1}: {', '.join(rows[at])[:100]}" for at in (header, below[0]))
            hint = f"add data.header_row={header + 1} or data.header_row={below[0] + 1}"
            raise Diagnosis("ambiguous-data", f"either of two rows of {name} could be the header", saw=saw, help=hint)
        else:
            break
    return None if _is_data(rows[header], [rows[at] for at in below]) else header


def _is_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and any(map(str.isalpha, cell)) and cell[-1] not in ".?!:。？！"  # noqa: RUF001


def _are_names(row: list[str]) -> bool:
    return all(map(_is_name, filter(None, row)))


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*\d", cell))


def _is_narrow_header(narrow: list[str], wide: list[str]) -> bool:
    """A header can be narrower than rows that have stray cells, if its cells look like names and theirs do not."""
    return filled(narrow) > 1 and _are_names(narrow) and not _are_names(wide)


def _title_likeness(row: list[str]) -> tuple[bool, bool]:
    """Rank how much a row looks like a title, which has dates and phrases where a header has single words."""
    cells = list(filter(None, row))
    is_dated = any(not _is_name(cell) or re.search(r"\b\d", cell) for cell in cells)
    return is_dated, any(len(cell.split()) > 1 for cell in cells)


def _column(rows: Table, at: int) -> list[str]:
    return [row[at] for row in rows if at < len(row) and row[at]]


def _stands_out(row: list[str], below: Table) -> bool:
    """Tell whether every cell is a name that differs from the column below it."""
    columns = [(cell, _column(below, at)) for at, cell in enumerate(row) if cell]
    return all(_is_name(cell) and cell not in column and _differs_in_kind(cell, column) for cell, column in columns)


def _differs_in_kind(name: str, column: list[str]) -> bool:
    """A name stands out above sentences or numbers, above a few repeated labels, or as one word above phrases."""
    is_word_over_phrases = len(name.split()) == 1 and all(len(other.split()) > 1 for other in column)
    return 5 * sum(map(_is_name, column)) <= len(column) or 2 * len(set(column)) <= len(column) or is_word_over_phrases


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
    has_sentence = any(cell[-1] in ".!。" and len(cell.split()) > 2 for cell, _ in cells)
    return is_alike or has_sentence or not any(_is_name(cell) for cell, _ in cells)
