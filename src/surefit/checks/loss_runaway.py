"""Checks that the loss does not diverge."""

import statistics
from collections import deque
from collections.abc import Callable

from surefit.core.diagnoses import Diagnosis
from surefit.core.reporter import Reporter

RECENT_STEPS = 8


class RunawayCheck:
    """A high loss may only mean harder data, so it is confirmed on the probe examples, whose first loss is known."""

    def __init__(self, first: float, measure: Callable[[], float]) -> None:
        self._first, self._measure = first, measure
        self._limit = self._suspect_above = _far_above(first)
        self._recent: deque[float] = deque(maxlen=RECENT_STEPS)

    @property
    def is_suspected(self) -> bool:
        return bool(self._recent) and self._recent[-1] > self._suspect_above

    def after(self, step: int, loss: float, opening: float) -> list[Diagnosis]:
        """Check a step's loss, and ignore a single spike. `opening` is step 1's loss, with any label smoothing."""
        self._recent.append(loss)
        self._suspect_above = max(self._suspect_above, _far_above(opening))
        recent = list(self._recent)
        lasting = len(recent) == RECENT_STEPS and min(statistics.median_low(recent), loss) > self._suspect_above
        steep = len(recent) >= 3 and min(recent[-3:]) > _raised(self._suspect_above, 3)
        if not (lasting or steep):
            return []
        now = self._measure()
        self._suspect_above = _raised(max(self._suspect_above, statistics.median(recent)), 1.25)
        return [self._diagnosis(step, now)] if now > self._limit else []

    def at_end(self, step: int, now: float, reporter: Reporter) -> None:
        """Check the last update. No step's loss can confirm what it did, so it takes a larger rise to stop."""
        if now > (self._limit if self.is_suspected else _raised(self._limit, 3)):
            reporter.fail(self._diagnosis(step, now))
        elif now > self._limit:
            text = f"on some training examples the loss has risen from {self._first:.3g} to {now:.3g}"
            reporter.warn(f"{text}: optimizer.lr is too high, or later data has made the model forget them")

    def _diagnosis(self, step: int, now: float) -> Diagnosis:
        saw = f"on a few fixed training examples it has gone from {self._first:.3g} to {now:.3g}"
        saw += f"\nthe last steps' losses were {', '.join(f'{loss:.3g}' for loss in self._recent)}" * bool(self._recent)
        hint = "lower optimizer.lr, or add optimizer.warmup_steps or optimizer.clip; then set output to a new folder"
        return Diagnosis("loss-runaway", f"the loss has diverged by step {step}", saw=saw, help=hint)


def _far_above(loss: float) -> float:
    return _raised(loss, 1.5) + 1


def _raised(loss: float, factor: float) -> float:
    """Raise a threshold by this factor, also if a user's loss makes it negative."""
    return max(loss * factor, loss / factor)
