"""Reads a length of training: a number of steps, a share of the run (`10%`), or for a cadence also `0.5 epochs`."""

import math
import re
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

WRITTEN = re.compile(r"\s*(\d*\.?\d+(?:e-\d+)?)\s*(%|epoch|)s?\s*", re.IGNORECASE)


def _read(value: Any, is_cadence: bool) -> int | str:
    if found := WRITTEN.fullmatch(str(value)):
        amount, unit = float(found[1]), found[2].lower()
        if amount or not is_cadence:
            if not unit and amount.is_integer():
                return int(amount)
            if unit == "%" and amount <= 100:
                return share(amount / 100)
            if unit == "epoch" and is_cadence:
                return epochs(amount)
    least, more = ("above 0", ", or a number of epochs as '1 epoch'") if is_cadence else ("from 0", "")
    raise ValueError(f"should be a whole number of steps {least}, or a share of the run as 10%{more}")


Span = Annotated[int | str, BeforeValidator(partial(_read, is_cadence=False))]
Cadence = Annotated[int | str, BeforeValidator(partial(_read, is_cadence=True))]


def share(of_run: float) -> str:
    return f"{of_run * 100:g}%"


def epochs(count: float) -> str:
    return f"{count:g} epoch" + "s" * (count != 1)


def steps_in(span: int | str, total: int) -> int:
    return span if isinstance(span, int) else math.floor(round(float(span[:-1]) * total / 100, 6))


def steps_between(cadence: int | str | None, total: int, per_epoch: int) -> int | None:
    if not isinstance(cadence, str):
        return cadence
    steps = float(cadence[:-1]) * total / 100 if cadence.endswith("%") else float(cadence.split()[0]) * per_epoch
    return max(1, math.ceil(round(steps, 3)))
