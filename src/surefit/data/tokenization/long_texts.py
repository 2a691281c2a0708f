"""Tokenizes a text of any length in bounded memory. A tokenizer needs some 400 bytes for each character at once."""

from typing import Any

import numpy as np

from surefit.core.liveness import liveness
from surefit.data.token_layout import Tokens

WINDOW_CHARACTERS = 100_000
OVERLAP_CHARACTERS = 4000


def ids_and_offsets(tokenizer: Any, text: str) -> tuple[Tokens, Tokens]:
    """Return the ids, and each token's first and last-plus-one character.

    A token depends only on the text near it. So windows overlap, and are joined where both have the same token, far
    from the edge of either.
    """
    parts, start = [], 0
    ids, offsets = _window(tokenizer, text, start)
    while start + WINDOW_CHARACTERS < len(text):
        liveness.tick()
        edge = start + WINDOW_CHARACTERS - OVERLAP_CHARACTERS
        at = int(np.searchsorted(offsets[:, 0], edge))
        start = int(offsets[at, 0]) if at < len(ids) else edge  # on a token's start, to keep step within a long word
        later_ids, later_offsets = _window(tokenizer, text, start)
        own, theirs = _seam(offsets, later_offsets, (start + edge + OVERLAP_CHARACTERS) // 2)
        parts.append((ids[:own], offsets[:own]))
        ids, offsets = later_ids[theirs:], later_offsets[theirs:]
    if not parts:
        return ids, offsets
    return np.concatenate([*(each for each, _ in parts), ids]), np.concatenate([*(each for _, each in parts), offsets])


def _window(tokenizer: Any, text: str, start: int) -> tuple[Tokens, Tokens]:
    part = text[start : start + WINDOW_CHARACTERS]
    found = tokenizer(part, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return np.array(found["input_ids"], np.int32), np.array(found["offset_mapping"], np.int32).reshape(-1, 2) + start


def _seam(earlier: Tokens, later: Tokens, middle: int) -> tuple[int, int]:
    """Return where, in each window, the tokens from the shared boundary nearest to `middle` begin."""
    shared = np.intersect1d(earlier[:, 0], later[:, 0])
    boundary = shared[np.abs(shared - middle).argmin()] if len(shared) else middle
    return int(np.searchsorted(earlier[:, 0], boundary)), int(np.searchsorted(later[:, 0], boundary))
