"""An example as text, with its supervised tokens marked."""

from itertools import groupby
from typing import Any

from surefit.data.examples import IGNORED, Example
from surefit.events import Shown


def shown(example: Example, tokenizer: Any, most_characters: int | None = None) -> Shown:
    """A piece that is over `most_characters` loses its middle, since templates go wrong at the ends."""
    ids, labels = example.input_ids.tolist(), example.labels.tolist()
    if example.encoder_decoder:
        ids, labels = ids + labels, [IGNORED] * len(ids) + labels
    pieces = []
    for supervised, pairs in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORED):
        text = tokenizer.decode([token for token, _ in pairs])
        if most_characters and len(text) > most_characters:
            text = f"{text[: most_characters // 2]} … {text[-most_characters // 2 :]}"
        pieces.append((text, supervised))
    return Shown(f"{example.place}: {example.tokens} tokens, {example.supervised()} supervised ⟦like this⟧", pieces)
