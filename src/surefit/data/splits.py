"""Leaves out repeats and holds rows out, and accounts for every row: trained on, held out, or left out for a reason."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surefit.core.events import Emit, Note
from surefit.data.steps import Part, Positions, random_keys

MOST_PIECES_A_ROW = 4  # on average. Beyond that the rows are books, and pieces of them are held out


def without_repeats(parts: Sequence[Part], emit: Emit) -> list[Part]:
    """Examples are compared by their tokens, and the first stays."""
    seen, kept = np.empty(0, np.uint64), []
    for part in parts:
        hashes, firsts = np.unique(part.table.hashes, return_index=True)
        own, seen = np.sort(firsts[~np.isin(hashes, seen)]), np.union1d(seen, hashes)
        if repeats := np.setdiff1d(part.positions, own).tolist():
            text = f"{len(repeats):,} of {len(part):,} examples repeat earlier ones, and are left out"
            emit(Note(f"{text}; the first is {part.table[repeats[0]].place}"))
        kept.append(replace(part, positions=own))
    return kept


def hold_out(part: Part, size: int, seed: int, number: int, is_text: bool) -> tuple[Part, Part]:
    """Return what is trained on, and whole rows that have `size` examples or a few more. `number` is the source's."""
    rows = part.table.rows[part.positions]
    if is_text and (len(part) > MOST_PIECES_A_ROW * len(np.unique(rows)) or rows[0] == rows[-1]):
        rows = part.positions
    _, owners, sizes = np.unique(rows, return_inverse=True, return_counts=True)
    order = _order(len(sizes), seed, number)
    held = np.isin(owners, order[: np.searchsorted(np.cumsum(sizes[order]), size) + 1])
    return replace(part, positions=part.positions[~held]), Part(part.table, part.positions[held])


def hold_out_in_format_1(part: Part, size: int, seed: int, number: int, is_text: bool) -> tuple[Part, Part]:
    """Format 1 drew among as many of the table's first examples as the part has, repeats or not."""
    order = _order(len(part), seed, number)
    return replace(part, positions=np.sort(order[size:])), Part(part.table, np.sort(order[:size]))


def _order(size: int, seed: int, number: int) -> Positions:
    return np.argsort(random_keys(size, seed, 0, 0, number), kind="stable")


def account(trained: Part, held_out: Part | None) -> dict[str, int]:
    """Count a source's rows by what became of them. A text that is split counts as trained on if any piece is."""
    table = trained.table
    ours = np.unique(table.rows[trained.positions])
    held = np.setdiff1d(table.rows[held_out.positions], ours) if held_out else ours[:0]
    repeats = len(np.unique(table.rows)) - len(ours) - len(held)
    counts = {"trained on": len(ours), "held out": len(held), "repeated": repeats} | table.tally.lost_by_reason
    return {fate: count for fate, count in counts.items() if count}
