"""Removes duplicates, splits off the held-out rows, and counts how many rows are trained on, held out or dropped."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefit.core.events import Emit, Note
from surefit.data.steps import Positions, Subset, random_keys

MOST_PIECES_A_ROW = 4  # if the average text is split into more, pieces are held out instead of whole rows


def deduplicate(subsets: Sequence[Subset], emit: Emit) -> list[Subset]:
    """Examples are compared by their tokens, and the first of each set of duplicates is kept."""
    seen, kept = np.empty(0, np.uint64), []
    for subset in subsets:
        hashes, firsts = np.unique(subset.table.hashes, return_index=True)
        unique, seen = np.sort(firsts[~np.isin(hashes, seen)]), np.union1d(seen, hashes)
        if repeats := np.setdiff1d(subset.positions, unique).tolist():
            text = f"{len(repeats):,} of {len(subset):,} examples repeat earlier ones, and are left out"
            emit(Note(f"{text}; the first is {subset.table[repeats[0]].place}"))
        kept.append(replace(subset, positions=unique))
    return kept


def hold_out(
    subset: Subset, size: int, seed: int, number: int, is_text: bool, classes: Positions | None = None
) -> tuple[Subset, Subset]:
    """Return the training and held-out examples of source `number`. Whole rows are held out, so `size` is a minimum.

    Given each example's class, the same share of every class is held out.
    """
    rows = subset.table.rows[subset.positions]
    if is_text and (len(subset) > MOST_PIECES_A_ROW * len(np.unique(rows)) or rows[0] == rows[-1]):
        rows = subset.positions
    _, firsts, owners, sizes = np.unique(rows, return_index=True, return_inverse=True, return_counts=True)
    order = _order(len(sizes), seed, number)
    if classes is not None:
        order = _interleaved(order, classes[firsts[order]])
    held = np.isin(owners, order[: np.searchsorted(np.cumsum(sizes[order]), size) + 1])
    return replace(subset, positions=subset.positions[~held]), Subset(subset.table, subset.positions[held])


def _interleaved(order: Positions, classes: Positions) -> Positions:
    """Spread each class evenly along the order, so that any first part of it has the classes in proportion."""
    shares = np.empty(len(order))
    for each in np.unique(classes):
        members = np.flatnonzero(classes == each)
        shares[members] = (np.arange(len(members)) + 0.5) / len(members)
    return order[np.argsort(shares, kind="stable")]


def hold_out_in_format_1(subset: Subset, size: int, seed: int, number: int) -> tuple[Subset, Subset]:
    """Format 1 drew from the table's first `len(subset)` examples, even if duplicates were among them."""
    order = _order(len(subset), seed, number)
    return replace(subset, positions=np.sort(order[size:])), Subset(subset.table, np.sort(order[:size]))


def _order(size: int, seed: int, number: int) -> Positions:
    return np.argsort(random_keys(size, seed, 0, 0, number), kind="stable")


def count_rows(trained: Subset, held_out: Subset | None) -> dict[str, int]:
    """Count a source's rows by what became of them. A text that is split counts as trained on if any piece is."""
    table = trained.table
    trained_rows = np.unique(table.rows[trained.positions])
    held = np.setdiff1d(table.rows[held_out.positions], trained_rows) if held_out else trained_rows[:0]
    repeats = len(np.unique(table.rows)) - len(trained_rows) - len(held)
    counts = {"trained on": len(trained_rows), "held out": len(held), "repeated": repeats} | table.stats.lost_by_reason
    return {outcome: count for outcome, count in counts.items() if count}
