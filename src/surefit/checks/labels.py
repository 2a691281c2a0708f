"""Shows how many rows each label has, and names labels that look like misspellings."""

from collections import Counter

from surefit.core.events import Note
from surefit.core.reporter import Reporter
from surefit.data.corpus import Corpus
from surefit.data.labels import near_twins

LABELS_SHOWN = 30
TWINS_SHOWN = 10


def describe_labels(corpus: Corpus, reporter: Reporter) -> None:
    if not (counts := corpus.labels):
        return
    # A space that the format puts before every answer is no part of a label.
    cut = int(all(label.startswith(" ") for label in counts))
    shown = [f"{_quoted(label[cut:])} {count:,}" for label, count in counts.most_common()]
    if len(shown) > LABELS_SHOWN:
        shown[LABELS_SHOWN - 5 : -5] = ["…"]
    reporter.emit(Note(f"the answers are {len(counts):,} labels, with these numbers of rows: {', '.join(shown)}"))
    if twins := near_twins(counts):
        pairs = [f"{_counted(counts, rare, cut)} is like {_counted(counts, usual, cut)}" for rare, usual in twins]
        more = f"; and {len(pairs) - TWINS_SHOWN:,} more" * (len(pairs) > TWINS_SHOWN)
        text = f"some labels look like one label spelled in two ways: {'; '.join(pairs[:TWINS_SHOWN])}{more}"
        reporter.warn(f"{text}. The model learns each spelling as a label of its own, so correct them in the data")


def _quoted(label: str) -> str:
    return label if label == label.strip() and "," not in label else repr(label)


def _counted(counts: Counter[str], label: str, cut: int) -> str:
    return f"{label[cut:]!r} ({counts[label]:,} row{'s' * (counts[label] > 1)})"
