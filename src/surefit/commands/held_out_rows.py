"""`surefit data --held-out` writes the rows that a run holds out, with all their columns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from surefit.commands.new_files import write_rows
from surefit.core.diagnoses import Diagnosis
from surefit.data.corpus import Corpus
from surefit.data.source_rows import rows_numbered


def write_held_out(corpus: Corpus, path: Path) -> int:
    """Return how many rows were written."""
    sources = [
        (dataset, set(subset.table.rows[subset.positions].tolist())) for dataset, subset in corpus.held_out_sources
    ]
    if not sources:
        raise Diagnosis("no-examples", "this config holds out no rows", help="set data.eval_share")
    for dataset, subset in zip(corpus.datasets, corpus.subsets, strict=False):
        held = next((numbers for source, numbers in sources if source is dataset), set())
        if held and (dataset.data.blocks or held.intersection(subset.table.rows[subset.positions].tolist())):
            message = f"pieces of the texts in {dataset.source.path} are held out, and not whole rows"
            raise Diagnosis("no-examples", message, help="put the held-out texts in a file, and name it in data.eval")

    def rows() -> Iterator[dict[str, Any]]:
        return (row for dataset, numbers in sources for _, row in rows_numbered(dataset.rows, numbers))

    write_rows(path, rows)
    return sum(len(numbers) for _, numbers in sources)
