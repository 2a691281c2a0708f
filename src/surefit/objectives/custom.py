"""Loads a user's own objective, `objective.type: FILE.py:CLASS`, and validates its keys."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from surefit.config import Config, ObjectiveConfig
from surefit.config.data import FORMATS
from surefit.core.diagnoses import Diagnosis, combined, describe, nearest
from surefit.core.user_code import file_of, load_named, place_of
from surefit.objectives.base import Objective

CODE = "bad-objective"


def load_objective(spec: str) -> type[Objective]:
    found = load_named(spec, CODE)
    if not (inspect.isclass(found) and issubclass(found, Objective)):
        hint = "to name a loss function, use objective.loss; docs/extending.md shows both"
        raise Diagnosis(CODE, f"{spec} is not a subclass of surefit.Objective", help=hint)
    if not issubclass(found.Settings, ObjectiveConfig):
        raise Diagnosis(CODE, f"{spec}.Settings is not a subclass of surefit.Objective.Settings")
    if found.loss is Objective.loss and found.step is Objective.step:
        raise Diagnosis(CODE, f"{spec} has no method `loss`", help="define loss(self, batch); see docs/extending.md")
    return found


def with_settings_of(kind: type[Objective], config: Config) -> Config:
    """Validate the keys under `objective` by the class's `Settings`, and then the rest of the config against them."""
    spec, given = config.objective.type, config.objective.model_dump(exclude_unset=True, exclude={"type"})
    try:
        settings = kind.Settings.model_validate(given).with_values(type=spec)
    except ValidationError as error:
        known = [key for key in kind.Settings.model_fields if key != "type"]
        raise combined([_bad_key(spec, detail, known) for detail in error.errors()]) from error
    if isinstance(settings.formats, str) or not settings.formats or set(settings.formats) - set(FORMATS):
        message = f"the formats of {spec} should be a tuple of row formats, but are {settings.formats!r}"
        raise Diagnosis(CODE, message, help=f"choose from {', '.join(FORMATS)}")
    config = config.with_values(objective=settings)
    if faults := [Diagnosis("bad-config", text) for _, text in config.faults()]:
        raise combined(faults)
    return config


def _bad_key(spec: str, detail: Any, known: list[str]) -> Diagnosis:
    key = ".".join(["objective", *map(str, detail["loc"])])
    if detail["type"] != "extra_forbidden":
        return Diagnosis("bad-config", f"{key} does not suit {spec}: {detail['msg'].removeprefix('Value error, ')}")
    match = nearest(str(detail["loc"][-1]), known)
    hint = f"did you mean objective.{match}?" if match else f"its Settings have {', '.join(known) or 'no keys'}"
    return Diagnosis("bad-config", f"unknown key {key}: {spec} has no such setting", help=hint)


@contextmanager
def custom_errors_explained(settings: ObjectiveConfig) -> Iterator[None]:
    """Report an exception in a user's objective or loss at its line, and not as a fault in surefit."""
    try:
        yield
    except Diagnosis:
        raise
    except (Exception, SystemExit) as error:
        files = {Path(frame.filename).resolve() for frame in traceback.extract_tb(error.__traceback__)}
        if spec := next((spec for spec in settings.custom_code.values() if file_of(spec) in files), None):
            raise Diagnosis(CODE, f"{spec} failed", at=place_of(error), saw=describe(error)) from error
        raise
