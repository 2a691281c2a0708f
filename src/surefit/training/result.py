"""Says how a run ended, in a form that can be sent between processes."""

import signal
import traceback
from dataclasses import dataclass, field
from typing import Any, Self

from surefit.core.diagnoses import Diagnosis, Interrupted, describe
from surefit.core.liveness import liveness


class InternalError(RuntimeError):
    """Stands for a bug in surefit that occurred in another process. Its text is that process's traceback."""


@dataclass(frozen=True)
class RunResult:
    status: str  # It is done, refused, stopped or interrupted.
    step: int = 0
    begun: bool = False  # Training had begun, so the run's folder belongs to this attempt.
    diagnosis: dict[str, Any] | None = None
    eval_loss: float | None = None
    signal: int = 0
    traceback: str = ""
    stack: list[str] = field(default_factory=list)
    remedy: dict[str, Any] = field(default_factory=dict)
    plan: dict[str, Any] | None = None  # `surefit check` sets it.
    config: dict[str, Any] | None = None  # The check of a later stage sets it.

    @classmethod
    def refusal(cls, diagnosis: Diagnosis) -> Self:
        return cls("refused", diagnosis=diagnosis.fields())

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Return the result for an error, at the step that this process has reached."""
        step, begun = liveness.step, liveness.begun
        if isinstance(error, KeyboardInterrupt):
            number = error.signal if isinstance(error, Interrupted) else signal.SIGINT
            return cls("interrupted", step, begun, signal=number)
        if isinstance(error, Diagnosis):
            return cls("stopped" if begun else "refused", step, begun, error.fields(), remedy=error.remedy)
        fault = Diagnosis("internal", "surefit has met a bug in its own code", saw=describe(error))
        return cls("stopped", step, begun, fault.fields(), traceback="".join(traceback.format_exception(error)))

    @property
    def code(self) -> str | None:
        return self.diagnosis["code"] if self.diagnosis else None

    def error(self) -> BaseException:
        if not self.diagnosis:
            return Interrupted(self.signal)
        if self.code == "internal":
            return InternalError(self.traceback)
        diagnosis = Diagnosis(**self.diagnosis)
        diagnosis.during_training, diagnosis.remedy = self.status == "stopped", self.remedy
        return diagnosis
