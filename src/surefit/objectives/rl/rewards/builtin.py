"""The reward functions that come with surefit."""

import re
from collections.abc import Callable
from typing import Any

from surefit.data.formats.detect import look_up
from surefit.objectives.rl.rewards.answer_match import agreements

BLANKS = ("", "nan")  # as a table writes a missing value


def exact_answer(completions: list[Any], column: str = "answer", **columns: list[Any]) -> list[float | None]:
    """1 where the final answer is that of the row's column, and else 0. A row that has none gives no reward."""
    if (answers := look_up(columns, column)) is None:
        raise ValueError(f"the rows have no column {column!r}; name theirs in options, as {{column: solution}}")
    known = {at: str(each) for at, each in enumerate(answers) if each is not None and str(each).strip() not in BLANKS}
    verdicts = dict(zip(known, agreements([(_text(completions[at]), each) for at, each in known.items()]), strict=True))
    return [float(verdicts[at]) if at in known else None for at in range(len(completions))]


def format(completions: list[Any], pattern: str = r"<think>.*?</think>\s*\S.*") -> list[float | None]:
    """1 where the whole answer, less the space around it, matches the regular expression, and else 0."""
    return [float(bool(re.fullmatch(pattern, _text(completion).strip(), re.DOTALL))) for completion in completions]


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


SHIPPED: dict[str, Callable[..., Any]] = {"exact_answer": exact_answer, "format": format}
