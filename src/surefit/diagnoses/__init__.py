"""The one error type that users see."""

import difflib
from collections.abc import Iterable
from typing import Any


class Diagnosis(Exception):
    """Why a run cannot go on: a stable code, the place, the evidence and the way out."""

    def __init__(
        self, code: str, message: str, *, at: str = "", saw: str = "", help: str = "", rank: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.at = at
        self.saw = saw
        self.help = help
        self.rank = rank
        self.during_training = False
        self.shown_elsewhere = False  # by another of a launcher's ranks

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("code", "message", "at", "saw", "help", "rank")}

    def __str__(self) -> str:
        details = {"at": self.at, "saw": self.saw, "help": self.help}
        lines = [f"  {label:<4} " + text.replace("\n", "\n       ") for label, text in details.items() if text]
        return "\n".join([f"error[{self.code}]: {self.message}", *lines])


class Interrupted(KeyboardInterrupt):
    """A signal ended the run. Between steps the state is whole, and is saved first."""

    def __init__(self, signal: int, between_steps: bool = False) -> None:
        super().__init__(signal)
        self.signal = signal
        self.between_steps = between_steps


def describe(error: BaseException) -> str:
    """A library's error as evidence: its type and the start of its text."""
    return f"{type(error).__name__}: {str(error).strip()[:600]}"


def nearest(word: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word.lower(), list(known), n=1)
    return matches[0] if matches else None
