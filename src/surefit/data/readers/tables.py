"""Rows under a header: what delimited text and a workbook's sheet have in common."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from surefit.core.diagnoses import Diagnosis
from surefit.data.places import BadRow, Place
from surefit.data.readers.headers import filled
from surefit.data.readers.rows import Layout, Row

UNNAMED = "unnamed column "

Cells = tuple[list[str], Place]


def is_unnamed(column: str) -> bool:
    return column.startswith(UNNAMED)


def named_rows(rows: Iterable[Cells], above: int | None, layout: Layout) -> Iterator[Row]:
    """The header follows `above` rows. With None there is no header, and the columns are numbered."""
    rows = iter(rows)
    layout.header_rows.add(0 if above is None else above + 1)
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
        is_told = layout.header_row is not None or not all(filled(cells) for cells, _ in titles[-1:])
        message = f"this looks like a row, and the header is below it, on {heading.unit} {heading.number}"
        stray = BadRow(message, help=f"if it is a title, add data.header_row={heading.number}")
        wide = (place for cells, place in titles if not is_told and filled(cells) >= max(2, filled(header)))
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
