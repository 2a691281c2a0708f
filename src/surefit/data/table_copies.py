"""Copies a workbook or a Parquet file with one more column. Their values have types that rows of text would lose."""

import warnings
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from surefit.data.row_location import Place
from surefit.data.writers import ROWS_AT_ONCE, as_workbook_text

Cells = Iterable[tuple[Place, str]]  # the new column's text, for each row that was read


def copy_workbook(original: Path, path: Path, column: str, cells: Cells, header_row: int) -> None:
    """A formula becomes its saved result, since openpyxl could keep only the formula, with no result."""
    import openpyxl

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # it warns about styles that it lacks
        book = openpyxl.load_workbook(original, data_only=True)
    for at, (place, text) in enumerate(cells):
        if not at:
            sheet = book[place.file.removeprefix(f"{original} sheet ")]
            free = 1 + max(cell.column for row in sheet.iter_rows() for cell in row if cell.value is not None)
            if header_row:
                as_workbook_text(sheet.cell(header_row, free), column)
        as_workbook_text(sheet.cell(place.number, free), text)
    book.save(path)


def copy_parquet(original: Path, path: Path, column: str, cells: Cells) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    file, texts, field = parquet.ParquetFile(original), (text for _, text in cells), pa.field(column, pa.string())
    with parquet.ParquetWriter(path, file.schema_arrow.append(field)) as writer:
        for batch in file.iter_batches(ROWS_AT_ONCE):
            writer.write_batch(batch.append_column(field, pa.array(islice(texts, len(batch)), field.type)))
