"""Finds a text's final answer, and decides whether two answers are the same."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce

from surefit.core.liveness import liveness
from surefit.objectives.rl.rewards.math_equality import are_equal

IN_BRACES = reduce(lambda inner, _: rf"(?:[^{{}}]|\{{{inner}\}})*", range(4), r"[^{}]*")
# A final answer is marked as in GSM8K (which a Markdown heading must not match), with tags, or with LaTeX's box.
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
# In prose, a formula is math between delimiters, or numbers, commands and groups that are joined by operators.
OPERATOR = r" *[*/^] *|[-+]| [-+] | ?\\(?:times|cdot) ?"
FORMULA = rf"\\\((.+?)\\\)|\\\[(.+?)\\\]|\$+([^$]+)\$+(?!\d)|(-?{TERM}(?:(?:{OPERATOR})?{TERM})*(?:\\?%)?)"
# Dates, times, versions and telephone numbers are not sums or ratios.
IDENTIFIER = r"\d+(?:[-:]\d+)+|\d+(?:[./]\d+){2,}|[A-Z\d]+"
# A question's own arithmetic is equal to its answer, and must not earn the reward.
UNSOLVED = r"[\d)}]\s*(?:[-+]|(?:\*|\\times|\\cdot|\\div)(?!\s*10\s*\^))\s*[\d(\\]"
FORMATTING = r"\\\$|\*\*|\{(?=,\})|(?<=\{,)\}|\\!"  # a currency sign, bold type, and what LaTeX sets around a comma
LONGEST_FORMULA = 300  # characters

FormulaPair = tuple[str, str]  # the wanted formula and the given one, in LaTeX


def answers_match(pairs: Sequence[tuple[str, str]]) -> list[bool]:
    """Return whether each pair agrees. A pair is a completion and the text that holds the wanted answer."""
    verdicts = [_compare(_final_answer(text), _final_answer(wanted)) for text, wanted in pairs]
    formulas = list(dict.fromkeys(each for each in verdicts if not isinstance(each, bool)))
    answers = dict(zip(formulas, are_equal(formulas, liveness.tick), strict=True))
    return [each if isinstance(each, bool) else answers[each] for each in verdicts]


def _final_answer(text: str) -> str:
    marked = [found for mark in MARKS for found in re.finditer(mark, text, re.DOTALL)]
    return (max(marked, key=re.Match.start)[1] if marked else text).strip()


def _compare(given: str, wanted: str) -> bool | FormulaPair:
    """Compare text and plain numbers exactly. For anything else, return the two formulas for math-verify."""
    given, wanted = (_normalize(text) for text in (given, wanted))
    if _strip_delimiters(given).casefold().split() == _strip_delimiters(wanted).casefold().split():
        return True
    wanted = _strip_delimiters(wanted)
    number = re.fullmatch(VALUE, wanted)
    if not number and (not _is_formula(wanted) or re.fullmatch(IDENTIFIER, wanted)):
        return False
    is_whole = _is_formula(given) and not (number and _is_more_than_a_value(given))
    given = _strip_delimiters(given) if is_whole else _last_formula(given)
    if number:
        given = given.rpartition("=")[2].strip()
        if found := re.fullmatch(VALUE, given):
            return _are_same_number(found, number)
        if re.search(UNSOLVED, re.sub(NUMBER, lambda each: each[0].lower().partition("e")[0], given)):
            return False
    return bool(given) and max(len(given), len(wanted)) <= LONGEST_FORMULA and (_latex(wanted), _latex(given))


def _normalize(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{MULTIPLICATION SIGN}", "*")
    return re.sub(FORMATTING, "", re.sub(r"(?<=\w)\*\*(?=\d)", "^", text)).removesuffix(".")


def _strip_delimiters(text: str) -> str:
    """Remove math delimiters, and a text command that wraps the whole text."""
    text = re.sub(r"\$|(?<!\\)\\[][()]", "", text).strip()
    return re.sub(r"\A\\text\w*\{([^{}]*)\}\Z", r"\1", text)


def _is_formula(text: str) -> bool:
    """Words are not formulas: algebra would read one as a product of letters, and so match its anagrams."""
    rest = re.sub(rf"{COMMAND}|{FUNCTIONS}|pi", "\\\\", text)
    has_words = re.search(r"[^\W\d_]{3}|(?<!\S)[^\W\d_]{2} +\w|\n", rest)
    return not has_words and bool(re.search(r"[\d\\]|\w\s*[+^=]\s*\w", rest))


def _is_more_than_a_value(text: str) -> bool:
    """Return whether the text has letters, such as a unit, or several numbers, of which only the last counts."""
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
    """Write out numbers such as 1e5, whose e would be Euler's number in LaTeX."""
    return re.sub(
        NUMBER, lambda found: f"{Decimal(found[0].replace(',', '')):f}" if "e" in found[0].lower() else found[0], text
    )
