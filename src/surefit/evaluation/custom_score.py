"""Scores answers with a user's own function."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.liveness import liveness
from surefit.core.user_code import place_of

CODE = "bad-score"
ARGUMENTS = ("answer", "reference", "prompt", "row")

Case = dict[str, Any]  # It has the ARGUMENTS, and the row's `place`.
ScoreCases = Callable[[Sequence[Case]], list[float]]


class ScoreFunction:
    """The function gets, by name, those of the ARGUMENTS that it lists."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._name = function, getattr(function, "__name__", "the score")
        parameters = inspect.signature(function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._takes = [name for name in ARGUMENTS if takes_any or name in parameters]
        needed = {n for n, each in parameters.items() if each.default is each.empty and each.kind != each.VAR_KEYWORD}
        if "answer" not in self._takes or not needed <= set(ARGUMENTS):
            message = f"{self._name} takes ({', '.join(parameters)}), which is not what a score is given"
            raise Diagnosis(CODE, message, help="give it the parameter answer, and any of reference, prompt and row")

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        return list(map(self._score, cases))

    def _score(self, case: Case) -> float:
        liveness.tick()
        try:
            value = self._function(**{name: case[name] for name in self._takes})
        except (Exception, SystemExit) as error:
            message = f"{self._name} failed on the answer to {case['place']}"
            saw = f"{describe(error)}\nthe answer was {case['answer']!r:.200}"
            hint = "it must give a number for any text, since an untrained model may write anything"
            raise Diagnosis(CODE, message, at=place_of(error), saw=saw, help=hint) from error
        if not (hasattr(value, "__float__") and not getattr(value, "ndim", 0) and math.isfinite(value)):
            message = f"{self._name} returned {value!r:.100} for the answer to {case['place']}"
            raise Diagnosis(CODE, message, help="return a finite number or a bool; higher must be better")
        return float(value)
