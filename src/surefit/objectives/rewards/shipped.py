"""The reward functions that come with surefit."""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import reduce
from typing import Any

from surefit.data.formats import look_up

NUMBER = r"(?:(?<!\w)-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|-?\.\d+"
BLANKS = ("", "nan")  # as a table writes a missing value
IN_BRACES = reduce(lambda inner, _: rf"(?:[^{{}}]|\{{{inner}\}})*", range(4), r"[^{}]*")
# Where a text marks its final answer: as GSM8K does, which a Markdown heading must not pass for; in tags; or in LaTeX.
MARKS = (
    r"####[ \t]*([-$\d][^\n a-zA-Z]*(?=[ \t]*\n)|[^\n]+(?=\s*\Z))",
    r"<answer>(.*?)</answer>",
    rf"\\boxed\{{({IN_BRACES})\}}",
)
PART_OF_MORE = r"(?:[/^]\s*|[\^}]\{|sqrt[{(]?)\Z"  # what stands before a denominator, a power or a radicand


def exact_answer(completions: list[Any], column: str = "answer", **columns: list[Any]) -> list[float | None]:
    """1 where the final answer is that of the row's column, and else 0. A row that has none gives no reward."""
    if (answers := look_up(columns, column)) is None:
        raise ValueError(f"the rows have no column {column!r}; name theirs in options, as {{column: solution}}")
    pairs = zip(map(_text, completions), answers, strict=True)
    return [
        None if wanted is None or str(wanted).strip() in BLANKS else float(_agree(text, str(wanted)))
        for text, wanted in pairs
    ]


def format(completions: list[Any], pattern: str = r"<think>.*?</think>\s*\S.*") -> list[float | None]:
    """1 where the whole answer, less the space around it, matches the regular expression, and else 0."""
    return [float(bool(re.fullmatch(pattern, _text(completion).strip(), re.DOTALL))) for completion in completions]


def _text(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _final(text: str) -> str:
    marked = [found for mark in MARKS for found in re.finditer(mark, text, re.DOTALL)]
    return (max(marked, key=re.Match.start)[1] if marked else text).strip().removesuffix(".")


def _agree(text: str, wanted: str) -> bool:
    given, wanted = _final(text), _final(wanted)
    if not (number := re.fullmatch(rf"\$?((?:{NUMBER})(?:[eE][-+]?\d\d?)?)%?", wanted)):
        return given.casefold().split() == wanted.casefold().split()
    given = re.sub(r"\\?\$|\{(?=,\})|(?<=\{,)\}", "", given)
    last = next(reversed(list(re.finditer(NUMBER, given))), None)
    if not last or re.search(PART_OF_MORE, given[: last.start()][-8:]):
        return False
    return Decimal(last[0].replace(",", "")) == Decimal(number[1].replace(",", ""))


SHIPPED: dict[str, Callable[..., Any]] = {"exact_answer": exact_answer, "format": format}
