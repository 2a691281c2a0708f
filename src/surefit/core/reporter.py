"""Turns a check's finding into an error, or into a warning if its code is listed in `checks.warn`."""

from collections.abc import Iterable

from surefit.core.codes import codes
from surefit.core.diagnoses import Diagnosis, combined
from surefit.core.events import Emit, Note


class Reporter:
    def __init__(self, lenient: Iterable[str], emit: Emit) -> None:
        self.emit = emit
        self._lenient = set(lenient)
        self._warned: set[str] = set()

    def fail(self, *findings: Diagnosis) -> None:
        """Raise the findings whose codes are not lenient. Warn about the others, but only once for each code."""
        for found in findings:
            if found.code in self._lenient - self._warned:
                self._warned.add(found.code)
                found.help = ""
                self.emit(Note(str(found).partition(": ")[2], warning=True, code=found.code))
        errors = [found for found in findings if found.code not in self._lenient]
        if errors and all(codes()[found.code].can_warn for found in errors):
            names = ", ".join(dict.fromkeys(found.code for found in errors))
            errors[0].help += f"\nto continue anyway, add {names} to checks.warn"
        if errors:
            raise combined(errors)

    def warn(self, text: str) -> None:
        self.emit(Note(text, warning=True))
