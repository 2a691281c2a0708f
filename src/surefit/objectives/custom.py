"""Loads a user's own objective, `objective.type: FILE.py:CLASS`, and validates its keys."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, ValidationError

from surefit.config import Config, ObjectiveConfig
from surefit.config.data import FORMATS
from surefit.core.diagnoses import Diagnosis, combined, describe, nearest
from surefit.core.user_code import file_of, load_named, place_of
from surefit.objectives.base import Objective
from surefit.objectives.custom_checks import CheckedObjective

CODE = "bad-objective"
ATTRIBUTES = ("formats", "uses_reference", "trains_score_head", "uses_dropout", "rates")


def load_objective(spec: str) -> type[Objective]:
    """Import the class, refuse what is plainly wrong with it, and return it with `CheckedObjective` around it."""
    try:
        found = load_named(spec, CODE)
    except Diagnosis as diagnosis:
        if isinstance(diagnosis.__cause__, PydanticUserError):
            diagnosis.help = f"a key in Settings needs a type; the attributes without one are {', '.join(ATTRIBUTES)}"
        raise
    if not (inspect.isclass(found) and issubclass(found, Objective)):
        hint = "to name a loss function, use objective.loss; docs/extending.md shows both"
        raise Diagnosis(CODE, f"{spec} is not a subclass of surefit.Objective", help=hint)
    if mistakes := [Diagnosis(CODE, f"{spec} {text}", help=hint) for text, hint in _mistakes_in(found)]:
        raise combined(mistakes)
    return type(found.__name__, (CheckedObjective, found), {})


def _mistakes_in(kind: type[Objective]) -> Iterator[tuple[str, str]]:
    if not (inspect.isclass(kind.Settings) and issubclass(kind.Settings, ObjectiveConfig)):
        yield "has Settings of another kind", "write class Settings(surefit.Objective.Settings)"
        return
    for key in sorted(kind.Settings.model_fields.keys() & set(dir(ObjectiveConfig))):
        hint = "remove its type annotation" if key in ATTRIBUTES else "give your key another name"
        yield f"has a key called {key}, which surefit.Objective.Settings uses", hint
    if not (isinstance(kind.Settings.rates, dict) and kind.Settings.rates.keys() >= ObjectiveConfig.rates.keys()):
        yield "lacks some of its rates", "give one each for full, lora and prompt"
    if kind.loss is Objective.loss and kind.evaluate is Objective.evaluate:
        yield "has no method `loss`", "define loss(self, batch); see docs/extending.md"
    for name, method in inspect.getmembers(Objective, inspect.isfunction):
        parameters = list(inspect.signature(method).parameters)
        try:
            inspect.signature(getattr(kind, name)).bind(*parameters)
        except TypeError:
            hint = f"make it {name}({', '.join(parameters)}), or give yours another name"
            yield f"replaces the method `{name}` with something that cannot be called in its place", hint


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
