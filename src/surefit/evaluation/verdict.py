"""Words a result for a reader. The terminal, the report and the model card all use this, and it needs no torch."""

from typing import Any

VERDICTS = {"better": "better than the start", "worse": "worse than the start", "not-shown": "not shown to be better"}
MAX_MATRIX_LABELS = 12
MISTAKES_SHOWN = 15


def verdict_text(outcome: dict[str, Any]) -> str:
    """Return the verdict and its findings, with a mark before each that needs attention."""
    found = (f"  {'!' if each['concern'] else '-'} {each['text']} {each['detail']}" for each in outcome["findings"])
    return "\n".join([f"verdict: {VERDICTS[outcome['verdict']]}. {outcome['text']}", *map(str.rstrip, found)])


def confusion_matrix(result: dict[str, Any]) -> tuple[list[str], dict[str, list[int]]] | None:
    """Return the predicted labels and a row of counts for each right one, unless they are too many to read."""
    confusion = result.get("confusion") or {}
    columns = list(dict.fromkeys([*confusion, *(label for counts in confusion.values() for label in counts)]))
    if not 0 < len(columns) <= MAX_MATRIX_LABELS:
        return None
    return columns, {label: [counts.get(column, 0) for column in columns] for label, counts in confusion.items()}


def commonest_mistakes(result: dict[str, Any]) -> list[tuple[str, str, int]]:
    """Return the right label, the predicted one and the number of rows."""
    pairs = ((right, *each) for right, counts in (result.get("confusion") or {}).items() for each in counts.items())
    return sorted((each for each in pairs if each[0] != each[1]), key=lambda each: -each[2])[:MISTAKES_SHOWN]
