"""From a YAML file or a dict, plus KEY=VALUE overrides, to a `Config` or to every mistake with its line."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, get_args

import yaml
from pydantic import BaseModel, ValidationError

from surefit.config.schema import ALTERNATIVES, ENGINES_KEYS, Config
from surefit.diagnoses import Diagnosis, describe, nearest

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Key = tuple[str, ...]

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32


@dataclass
class Draft:
    """Settings as they were written, and where each was written."""

    values: dict[str, Any]
    name: str = "the config"
    places: dict[Key, str] = field(default_factory=dict)

    @classmethod
    def read(cls, source: ConfigSource, overrides: Sequence[str] = ()) -> Self:
        if isinstance(source, Config):
            draft = cls(source.as_given())
        elif isinstance(source, Mapping):
            draft = cls(copy.deepcopy(dict(source)))
        else:
            draft = cls({}, str(source))
            draft._read_file(Path(source).expanduser())
        for override in overrides:
            draft._override(override)
        return draft

    def validate(self) -> Config:
        try:
            return Config.model_validate(self.values)
        except ValidationError as error:
            mistakes = self._mistakes(error)
        message = mistakes[0][1] if len(mistakes) == 1 else f"{self.name} has {len(mistakes)} mistakes"
        raise Diagnosis(
            "bad-config",
            message,
            at=mistakes[0][0] if len(mistakes) == 1 else "",
            saw="\n".join(f"{place}: {text}" for place, text in mistakes) if len(mistakes) > 1 else "",
            help="docs/config.md lists every key and its values",
        )

    def _read_file(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
            if len(text) > MAX_BYTES:
                raise Diagnosis("bad-config", f"{path} is over the limit of 1 MiB for a config")
            self._note_places(yaml.compose(text, yaml.SafeLoader), ())
            values = yaml.safe_load(text)
        except OSError as error:
            raise Diagnosis("bad-config", f"cannot read {path}", saw=describe(error)) from error
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            raise Diagnosis(
                "bad-config",
                f"{path} is not valid YAML",
                at=f"{path} line {mark.line + 1}" if mark else "",
                saw=getattr(error, "problem", None) or describe(error),
                help="save it as UTF-8, indent with spaces, and quote values that hold ': ', '#' or '*'",
            ) from error
        if not isinstance(values, dict):
            raise Diagnosis("bad-config", f"{path} holds no settings", help="give model.name, data.train and output")
        self.values = copy.deepcopy(values)

    def _note_places(self, node: yaml.Node | None, key: Key) -> None:
        if len(key) > MAX_DEPTH or len(self.places) > MAX_VALUES:
            raise Diagnosis(
                "bad-config", f"{self.name} is over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            )
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(name.value), name, child) for name, child in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(str(index), child, child) for index, child in enumerate(node.value)]
        for name, start, child in children:
            place = f"{self.name} line {start.start_mark.line + 1}"
            if earlier := self.places.get((*key, name)):
                message = f"{'.'.join((*key, name))} is given twice"
                raise Diagnosis("bad-config", message, at=f"{earlier} and {place}", help="keep one of them")
            self.places[*key, name] = place
            self._note_places(child, (*key, name))

    def _override(self, override: str) -> None:
        dotted, equals, text = override.partition("=")
        key = tuple(dotted.strip().split("."))
        if not equals or not all(key):
            raise Diagnosis("bad-config", f"{override!r} is not KEY=VALUE", help="write it as train.steps=10")
        try:
            value = yaml.safe_load(text)
            self.values = _with_value(self.values, key, value)
        except (yaml.YAMLError, RecursionError, ValueError, IndexError) as error:
            raise Diagnosis("bad-config", f"cannot apply {override!r}", saw=describe(error)) from error
        self.places = {known: place for known, place in self.places.items() if known[: len(key)] != key}
        self.places[key] = f"the override {override}"
        if key == ("parallel", "engine"):
            for own, engine in ENGINES_KEYS.items():
                if value != engine and not self._place(("parallel", own)).startswith("the override"):
                    self.values["parallel"].pop(own, None)
        for section, *pair in ALTERNATIVES:
            if len(key) > 1 and key[0] == section and key[1] in pair and value is not None:
                other = pair[1 - pair.index(key[1])]
                if not self.places.get((section, other), "").startswith("the override"):
                    self.values[section].pop(other, None)

    def _mistakes(self, error: ValidationError) -> list[tuple[str, str]]:
        found: dict[Key, list[Any]] = {}
        for detail in error.errors():
            key = self._written_key(detail["loc"])
            if detail["type"] == "missing":
                key = (*key, str(detail["loc"][-1]))
            found.setdefault(key, []).append(detail)
        return [(self._place(key), _explain(key, details)) for key, details in found.items()]

    def _written_key(self, location: Sequence[int | str]) -> Key:
        """Pydantic's location without the names that it gives to the arms of a union."""
        key: list[str] = []
        values: Any = self.values
        for part in location:
            in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
            if in_list or (isinstance(values, dict) and part in values):
                key.append(str(part))
                values = values[part]
        return tuple(key)

    def _place(self, key: Key) -> str:
        return next((self.places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.places), self.name)


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    return Draft.read(source, overrides).validate()


def _with_value(values: Any, key: Key, value: Any) -> Any:
    """A copy, so that a section shared through a YAML anchor changes in one place only."""
    if not key:
        return value
    if isinstance(values, list):
        changed = list(values)
        changed[int(key[0])] = _with_value(values[int(key[0])], key[1:], value)
        return changed
    if values is not None and not isinstance(values, dict):
        raise ValueError(f"{values!r} is a value, not a section with a key {key[0]!r}")
    return {**(values or {}), key[0]: _with_value((values or {}).get(key[0]), key[1:], value)}


def _explain(key: Key, details: list[Any]) -> str:
    dotted, first = ".".join(key), details[0]
    if first["type"] == "missing":
        return f"{dotted} is required"
    if first["type"] in ("extra_forbidden", "invalid_key"):
        return f"unknown key {dotted}{_suggest(key)}"
    if first["type"] == "none_required":
        return f"{dotted} must be unset: surefit does not read such files yet; use parallel.engine and its keys"
    if first["type"] == "model_type":
        return f"{dotted} should be a section of keys, not {first['input']!r}"
    reasons = [detail["msg"].removeprefix("Value error, ").removeprefix("Input ") for detail in details]
    reason = ", or ".join(dict.fromkeys(reasons))
    if first["type"] == "value_error" and isinstance(first["input"], dict):
        return f"{dotted}: {reason}" if dotted else reason
    return f"{dotted} {reason}, but is {str(first['input'])[:80]!r}"


def _suggest(key: Key) -> str:
    known = list(dict.fromkeys(_known_keys(Config, ())))
    section = tuple(part for part in key[:-1] if not part.isdigit())
    if (*section, key[-1]) in known:
        return ": it belongs to another type of " + ".".join(section)
    elsewhere = [other for other in known if other[-1] == key[-1].rpartition(".")[2]]
    if match := nearest(key[-1], [other[-1] for other in known if other[:-1] == section]):
        elsewhere.append((*section, match))
    return f"; did you mean {'.'.join(elsewhere[0])}?" if elsewhere else ""


def _known_keys(annotation: Any, key: Key) -> Iterator[Key]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        yield from ((*key, name) for name in fields)
        for name, declared in fields.items():
            yield from _known_keys(declared.annotation, (*key, name))
    for argument in get_args(annotation):
        yield from _known_keys(argument, key)
