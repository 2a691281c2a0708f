"""Rows under a header: what delimited text and a workbook's sheet have in common."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from surefit.data.places import BadRow, Place
from surefit.data.rows import Row
from surefit.diagnoses import Diagnosis

HEADER_WITHIN_ROWS = 20
UNNAMED = "unnamed column "

Cells = tuple[list[str], Place]


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def is_unnamed(column: str) -> bool:
    return column.startswith(UNNAMED)


def likely_header(rows: list[list[str]]) -> int:
    """Where no row has known columns. A title fills one cell."""
    return max(range(len(rows)), key=lambda at: min(2, filled(rows[at])), default=0)


def named_rows(rows: Iterable[Cells], above: int) -> Iterator[Row]:
    """The header follows this many rows."""
    rows = iter(rows)
    titles = list(islice(rows, above))
    for cells, heading in islice(rows, 1):
        header = [name.strip() for name in cells]
        while header and not header[-1]:  # a spreadsheet pads every line to the widest
            header.pop()
        lower = [name.lower() for name in header]
        if twice := [name for name in lower if name and lower.count(name) > 1]:
            raise Diagnosis("ambiguous-data", f"two columns are called {twice[0]!r}", at=str(heading))
        for cells, place in titles:
            if filled(cells) >= max(2, filled(header)):
                message = f"this looks like a row, and the header is below it, on {heading.unit} {heading.number}"
                yield Row(BadRow(message), place)
        yield from (Row(_named(header, cells), place) for cells, place in rows if filled(cells))


def _named(header: list[str], cells: list[str]) -> dict[str, Any] | BadRow:
    if filled(cells[len(header) :]):
        message = f"the row has {len(cells)} cells and the header has {len(header)}"
        return BadRow(message, help="name every column, and in a text file put quotes around a cell with the delimiter")
    if [cell.strip() for cell in cells[: len(header)]] == header:
        return BadRow("the row repeats the header", help="remove it")
    numbered = enumerate(zip(header, cells, strict=False), 1)
    return {name or f"{UNNAMED}{number}": cell for number, (name, cell) in numbered if name or cell.strip()}
