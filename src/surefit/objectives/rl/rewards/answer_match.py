"""Finds a text's final answer, and decides whether two answers are the same."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce

from surefit.core.liveness import liveness
from surefit.objectives.rl.rewards.math_equality import are_equal

IN_BRACES = reduce(lambda inner, _: rf"(?:[^{{}}]|\{{{inner}\}})*", range(4), r"[^{}]*")
# Where a text marks its final answer: as GSM8K does, which a Markdown heading must not pass for; in tags; or in LaTeX.
MARKS = (
    r"####[ \t]*([-$\d](?:[^\n a-zA-Z]|[eE](?=[-+]?\d))*(?=[ \t]*\n)|[^\n]+(?=\s*\Z))",
    r"<answer>(.*?)</answer>",
    rf"\\boxed\{{({IN_BRACES})\}}",
)
NUMBER = r"(?:(?<![\w)}])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
VALUE = rf"({NUMBER})(\s*\\?%)?"
FUNCTIONS = "sqrt|sin|cos|tan|log|exp"
COMMAND = r"\\(?:text\w*|mathrm|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+"
TERM = rf"(?:{NUMBER}|\\[a-zA-Z]+|(?<![a-zA-Z])(?:{FUNCTIONS}|pi)(?![a-zA-Z])|\{{{IN_BRACES}\}}|\([-+*/^\d. ]+\))"
# In prose: mathematics between delimiters, or a run of numbers, commands and groups that operators join.
JOINT = r" *[*/^] *|[-+]| [-+] | ?\\(?:times|cdot) ?"
FORMULA = rf"\\\((.+?)\\\)|\\\[(.+?)\\\]|\$+([^$]+)\$+(?!\d)|(-?{TERM}(?:(?:{JOINT})?{TERM})*(?:\\?%)?)"
# Dates, times, versions and telephone numbers are not sums or ratios.
LABEL = r"\d+(?:[-:]\d+)+|\d+(?:[./]\d+){2,}|[A-Z\d]+"
# A question's own arithmetic is equal to its answer, and must not earn the reward.
UNSOLVED = r"[\d)}]\s*(?:[-+]|(?:\*|\\times|\\cdot|\\div)(?!\s*10\s*\^))\s*[\d(\\]"
ORNAMENTS = r"\\\$|\*\*|\{(?=,\})|(?<=\{,)\}|\\!"  # a currency sign, bold type, and what LaTeX sets around a comma
LONGEST_FORMULA = 300  # characters

Question = tuple[str, str]  # what was wanted and what was given, in LaTeX


def agreements(pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """Each pair is a completion, and the text that holds the wanted answer."""
    verdicts = [_verdict(_final(text), _final(wanted)) for text, wanted in pairs]
    questions = list(dict.fromkeys(each for each in verdicts if not isinstance(each, bool)))
    answers = dict(zip(questions, are_equal(questions, liveness.tick), strict=True))
    return [each if isinstance(each, bool) else answers[each] for each in verdicts]


def _final(text: str) -> str:
    marked = [found for mark in MARKS for found in re.finditer(mark, text, re.DOTALL)]
    return (max(marked, key=re.Match.start)[1] if marked else text).strip()


def _verdict(given: str, wanted: str) -> bool | Question:
    """Text and plain numbers are decided here, exactly. The rest is a question for algebra."""
    given, wanted = (_tidied(text) for text in (given, wanted))
    if _bare(given).casefold().split() == _bare(wanted).casefold().split():
        return True
    wanted = _bare(wanted)
    number = re.fullmatch(VALUE, wanted)
    if not number and (not _is_formula(wanted) or re.fullmatch(LABEL, wanted)):
        return False
    is_whole = _is_formula(given) and not (number and _is_more_than_a_value(given))
    given = _bare(given) if is_whole else _last_formula(given)
    if number:
        given = given.rpartition("=")[2].strip()
        if found := re.fullmatch(VALUE, given):
            return _are_same_number(found, number)
        if re.search(UNSOLVED, re.sub(NUMBER, lambda each: each[0].lower().partition("e")[0], given)):
            return False
    return bool(given) and max(len(given), len(wanted)) <= LONGEST_FORMULA and (_latex(wanted), _latex(given))


def _tidied(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{MULTIPLICATION SIGN}", "*")
    return re.sub(ORNAMENTS, "", re.sub(r"(?<=\w)\*\*(?=\d)", "^", text)).removesuffix(".")


def _bare(text: str) -> str:
    """Returns it without the delimiters of mathematics, or a text command around all of it."""
    text = re.sub(r"\$|(?<!\\)\\[][()]", "", text).strip()
    return re.sub(r"\A\\text\w*\{([^{}]*)\}\Z", r"\1", text)


def _is_formula(text: str) -> bool:
    """Algebra would read a word as a product of letters, and so take its anagrams for it."""
    rest = re.sub(rf"{COMMAND}|{FUNCTIONS}|pi", "\\\\", text)
    has_words = re.search(r"[^\W\d_]{3}|(?<!\S)[^\W\d_]{2} +\w|\n", rest)
    return not has_words and bool(re.search(r"[\d\\]|\w\s*[+^=]\s*\w", rest))


def _is_more_than_a_value(text: str) -> bool:
    """Where a number is wanted, a letter is a unit or a name, and of several numbers the last counts."""
    rest = re.sub(rf"{COMMAND}|{FUNCTIONS}|pi|{NUMBER}", "0", text)
    return bool(re.search(r"[^-+*/^=%$(){}[\]\\\s0]", rest) or re.search(r"\d[\s$]+\d+(?![\d/])", text))


def _last_formula(text: str) -> str:
    found = [each[each.lastindex or 0] for each in re.finditer(FORMULA, text[-4 * LONGEST_FORMULA :])]
    last = next((each for each in reversed(found) if re.search(r"\d|\\(?:pi|infty)", each)), "").strip()
    if _is_formula(last):
        return last
    return next(reversed(re.findall(NUMBER, last)), "")  # prose between two dollar signs, or in braces


def _are_same_number(one: re.Match[str], other: re.Match[str]) -> bool:
    """50% is both 50 and 0.5, since data holds percentages either way."""

    def readings(found: re.Match[str], as_share: bool) -> set[Decimal]:
        number = Decimal(found[1].replace(",", ""))
        return {number, number / 100} if as_share and found[2] else {number}

    differ = bool(one[2]) != bool(other[2])
    return bool(readings(one, differ) & readings(other, differ))


def _latex(text: str) -> str:
    """In LaTeX, the e of 1e5 would be Euler's number."""
    return re.sub(
        NUMBER, lambda found: f"{Decimal(found[0].replace(',', '')):f}" if "e" in found[0].lower() else found[0], text
    )
