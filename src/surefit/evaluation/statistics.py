"""Says how much two models differ on some rows, with a 95% confidence interval."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = Sequence[Sequence[float]]  # Each row is a sum, and the count that it is over: 1 for a score, or its tokens.
FEWEST_ROWS = 4
LOSS = "loss"  # This is the one metric for which lower is better.
# An update that changes no answer still lowers every row's loss a little, which would be significant and useless.
LEAST_LOSS_CHANGE = 0.01


class Difference(NamedTuple):
    before: float
    after: float
    interval: tuple[float, float] | None  # around `after - before`; None if there are too few rows
    rows: int

    def verdict(self, metric: str) -> str:
        if not self.interval:
            return "not-shown"
        (low, high), least = self.interval, 0.0
        if metric == LOSS:
            low, high, least = -high, -low, LEAST_LOSS_CHANGE * abs(self.before)
        return "better" if low > least else "worse" if high < -least else "not-shown"

    @property
    def digits(self) -> int:
        return digits_for(self.before, self.after, *self.interval or ())

    def describe(self) -> str:
        change, digits = self.after - self.before, self.digits
        if not self.interval:
            return f"{change:+.{digits}f}, on too few rows for an interval"
        return f"{change:+.{digits}f}, 95% interval {self.interval[0]:+.{digits}f} to {self.interval[1]:+.{digits}f}"


def digits_for(*values: float) -> int:
    return 1 if max(map(abs, values)) >= 10 else 3


def mean(rows: Rows) -> float:
    return sum(total for total, _ in rows) / sum(count for _, count in rows)


def paired_difference(before: Rows, after: Rows) -> Difference:
    """Use Student's interval for the rows' differences, since each row's own difficulty cancels in them."""
    old, new = _per_row(before), _per_row(after)
    changes, count = new - old, len(old)
    if count < FEWEST_ROWS:
        return Difference(mean(before), mean(after), None, count)
    centre, error = changes.mean(), changes.std(ddof=1) / math.sqrt(count)
    bound = math.inf
    if len(np.unique(changes.round(9))) <= 3:
        # A few rows that all went the same way have no spread, and would prove anything. Agresti and Min (2005)
        # mend this for right-or-wrong scores by adding half a row of each of the four outcomes.
        if top := _top_score(old, new):
            bound = top
        size = top or np.abs(changes).max()
        centre = changes.sum() / (count + 2)
        error = math.sqrt(np.square(changes).sum() + size**2 - changes.sum() * centre) / (count + 2)
    reach = _student(count - 1) * error
    interval = float(max(-bound, centre - reach)), float(min(bound, centre + reach))
    return Difference(mean(before), mean(after), interval, count)


def unpaired_difference(before: Rows, after: Rows) -> Difference:
    """This is for two models that were scored on different rows."""
    sides, count = (_per_row(before), _per_row(after)), min(len(before), len(after))
    if count < FEWEST_ROWS:
        return Difference(mean(before), mean(after), None, count)
    if top := _top_score(*sides):  # Agresti and Caffo (2000) add a right and a wrong row to each side.
        sides = np.append(sides[0], [0, top]), np.append(sides[1], [0, top])
    reach = _student(count - 1) * math.sqrt(sum(side.var(ddof=1) / len(side) for side in sides))
    change = float(sides[1].mean() - sides[0].mean())
    return Difference(mean(before), mean(after), (change - reach, change + reach), count)


def _top_score(*sides: NDArray[np.float64]) -> float | None:
    """Return the score of a right answer, if every answer is either right or wrong."""
    values = set(np.concatenate(sides).round(9))
    return next((top for top in (100, 1) if values <= {0, top}), None)


def _per_row(rows: Rows) -> NDArray[np.float64]:
    """Return numbers whose plain mean is the ratio of the sums to the counts, and has that ratio's variance."""
    totals, counts = np.array(rows, np.float64).T
    return mean(rows) + (totals - mean(rows) * counts) / counts.mean()


def _student(freedom: int) -> float:
    """Return the 97.5% quantile of Student's t by Fisher's expansion, which is within 1% from 3 degrees on."""
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
