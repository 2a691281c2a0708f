"""Decides by math-verify whether two formulas are equal.

Its time limits are signals, which only a main thread can have, and without them one answer such as 9^{9^{9}} would
hang the run. Another thread therefore runs this file as a program, so it imports nothing of surefit.
"""

import json
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

TIMEOUT_SECONDS = 5  # for reading a formula, and for comparing two
SECONDS_TO_START = 60
RELATIVE_ERROR = 1e-5


def are_equal(pairs: Sequence[Sequence[str]], tick: Callable[[], object] = lambda: None) -> list[bool]:
    """Compare each pair of a wanted formula and a given one. `tick` is called after each."""
    if pairs and threading.current_thread() is not threading.main_thread():
        limit = SECONDS_TO_START + 3 * TIMEOUT_SECONDS * len(pairs)
        program = [sys.executable, "-P", __file__]
        answers = subprocess.check_output(program, input=json.dumps(pairs), text=True, timeout=limit)
        return list(json.loads(answers))
    verdicts = []
    for wanted, given in pairs:
        verdicts.append(_is_equal(wanted, given))
        tick()
    return verdicts


def _is_equal(wanted: str, given: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    # math-verify 0.9 cancels any alarm that the caller has set.
    timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        extraction = [LatexExtractionConfig(boxed_match_priority=0)]
        boxed = (rf"\boxed{{{text}}}" for text in (wanted, given))
        formulas = [parse(text, extraction, "no_fallback", "first_match", TIMEOUT_SECONDS) for text in boxed]
        if not verify(*formulas, timeout_seconds=TIMEOUT_SECONDS):
            return False
        return "." not in wanted + given or not _differ_in_small_digits(*(each[0] for each in formulas))
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)


def _differ_in_small_digits(wanted: Any, given: Any) -> bool:
    """math-verify rounds a decimal to six places, at which all small numbers are equal."""
    if not all(getattr(each, "is_number", False) for each in (wanted, given)):
        return False
    one, other = complex(wanted.doit()), complex(given.doit())
    return abs(one) < 0.1 and abs(one - other) > RELATIVE_ERROR * abs(one)


if __name__ == "__main__":
    print(json.dumps(are_equal(json.load(sys.stdin))))
