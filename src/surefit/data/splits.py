"""Removes duplicates, splits off the held-out rows, and counts how many rows are trained on, held out or dropped."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefit.core.events import Emit, Note
from surefit.data.steps import Part, Positions, random_keys

MOST_PIECES_A_ROW = 4  # if the average text is split into more, pieces are held out instead of whole rows


def deduplicate(parts: Sequence[Part], emit: Emit) -> list[Part]:
    """Examples are compared by their tokens, and the first of each set of duplicates is kept."""
    seen, kept = np.empty(0, np.uint64), []
    for part in parts:
        hashes, firsts = np.unique(part.table.hashes, return_index=True)
        unique, seen = np.sort(firsts[~np.isin(hashes, seen)]), np.union1d(seen, hashes)
        if repeats := np.setdiff1d(part.positions, unique).tolist():
            text = f"{len(repeats):,} of {len(part):,} examples repeat earlier ones, and are left out"
            emit(Note(f"{text}; the first is {part.table[repeats[0]].place}"))
        kept.append(replace(part, positions=unique))
    return kept


def hold_out(part: Part, size: int, seed: int, number: int, is_text: bool) -> tuple[Part, Part]:
    """Return the training and held-out examples of source `number`. Whole rows are held out, so `size` is a minimum."""
    rows = part.table.rows[part.positions]
    if is_text and (len(part) > MOST_PIECES_A_ROW * len(np.unique(rows)) or rows[0] == rows[-1]):
        rows = part.positions
    _, owners, sizes = np.unique(rows, return_inverse=True, return_counts=True)
    order = _order(len(sizes), seed, number)
    held = np.isin(owners, order[: np.searchsorted(np.cumsum(sizes[order]), size) + 1])
    return replace(part, positions=part.positions[~held]), Part(part.table, part.positions[held])


def hold_out_in_format_1(part: Part, size: int, seed: int, number: int, is_text: bool) -> tuple[Part, Part]:
    """Format 1 drew from the table's first `len(part)` examples, even if duplicates were among them."""
    order = _order(len(part), seed, number)
    return replace(part, positions=np.sort(order[size:])), Part(part.table, np.sort(order[:size]))


def _order(size: int, seed: int, number: int) -> Positions:
    return np.argsort(random_keys(size, seed, 0, 0, number), kind="stable")


def count_rows(trained: Part, held_out: Part | None) -> dict[str, int]:
    """Count a source's rows by what became of them. A text that is split counts as trained on if any piece is."""
    table = trained.table
    trained_rows = np.unique(table.rows[trained.positions])
    held = np.setdiff1d(table.rows[held_out.positions], trained_rows) if held_out else trained_rows[:0]
    repeats = len(np.unique(table.rows)) - len(trained_rows) - len(held)
    counts = {"trained on": len(trained_rows), "held out": len(held), "repeated": repeats} | table.tally.lost_by_reason
    return {outcome: count for outcome, count in counts.items() if count}
