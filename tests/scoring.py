"""`pytest --drill`: runs the tests that provoke the failures in docs/drill.md, and prints the score."""

import re
from collections import defaultdict

from tiny import ROOT


def failures():
    """Each id, with what surefit does about it."""
    rows = re.findall(r"^\| ([A-Z]\d+) \| (.*) \| (.*) \|$", (ROOT / "docs" / "drill.md").read_text(), re.M)
    return {name: outcome for name, _, outcome in rows}


def ids_of(item):
    return [name for mark in item.iter_markers("drill") for name in mark.args]


class Score:
    def __init__(self):
        self._outcomes = defaultdict(set)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            for name in dict(report.user_properties).get("drill", ()):
                self._outcomes[name].add(report.outcome)

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section("the drill")
        held, cases = 0, failures()
        if terminalreporter.config.getoption("markexpr"):  # only a part of the drill was asked for
            cases = {name: outcome for name, outcome in cases.items() if self._outcomes[name]}
        for name, outcome in cases.items():
            seen = self._outcomes[name]
            verdict = "FAILED" if "failed" in seen else "ok" if "passed" in seen else "not run"
            held += verdict == "ok"
            partly = " (a part is not run here)" * (verdict == "ok" and "skipped" in seen)
            terminalreporter.line(f"{name:<4} {verdict:<8}{outcome.replace('`', '')}{partly}")
        terminalreporter.line(f"score: {held} of {len(cases)}", bold=True)
