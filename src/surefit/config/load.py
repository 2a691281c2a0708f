"""From a YAML file or a dict, plus KEY=VALUE overrides, to a `Config` or to every mistake with its line."""

import copy
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml
from pydantic import ValidationError

from surefit.config.errors import conflicts_in, mistakes_in, what_is_left
from surefit.config.overrides import override_value
from surefit.config.saved_config import is_record
from surefit.config.scalars import Takes, construct
from surefit.config.schema import ENGINES_KEYS, Config, replaced_by
from surefit.config.sections import Key, without_key
from surefit.core.diagnoses import Diagnosis, describe

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32


class Repeat(NamedTuple):
    """A key that one section of a file gives twice, with two values."""

    key: Key
    earlier: str
    later: str


@dataclass
class Draft:
    """Settings as they were written, and where each was written."""

    values: dict[str, Any]
    name: str = "the config"
    places: dict[Key, str] = field(default_factory=dict)
    repeats: list[Repeat] = field(default_factory=list)

    @classmethod
    def read(cls, source: ConfigSource, overrides: Sequence[str] = (), last_wins: bool = False) -> Self:
        """A key that is given twice is refused, unless the `last_wins`, as it does in other tools' files."""
        if isinstance(source, Config):
            draft = cls(source.as_given())
        elif isinstance(source, Mapping):
            draft = cls(dict(source))
        else:
            draft = cls({}, str(source))
            draft._read_file(Path(os.path.expanduser(source)))  # noqa: PTH111 - pathlib fails on an unknown user
        if not last_wins:
            draft.refuse_repeats()
        if is_record(draft.values):  # before the overrides, which are asked for whatever their values
            draft.values = Config.asked_in(draft.values)
        return draft.overridden(overrides)

    def refuse_repeats(self) -> None:
        for key, earlier, later in self.repeats:
            message = f"{'.'.join(key)} is given twice"
            raise Diagnosis("bad-config", message, at=f"{earlier} and {later}", help="keep one of them")

    def overridden(self, overrides: Sequence[str]) -> Self:
        """A copy."""
        draft = type(self)(copy.deepcopy(self.values), self.name, dict(self.places), list(self.repeats))
        for override in overrides:
            draft._override(override)
        return draft

    def validate(self) -> Config:
        config, mistakes = self.examine()
        if mistakes:
            raise mistakes
        return config

    def examine(self) -> tuple[Config, Diagnosis | None]:
        """Every mistake, and the config that is left without them, in which further faults can be sought."""
        try:
            config, mistakes = Config.model_validate(self.values, context="conflicts later"), {}
        except ValidationError as error:
            mistakes = mistakes_in(error, self.values)
            config = what_is_left(self.values, mistakes)
        texts = list(mistakes.items())
        spoiled = {key[:2][-1] for key in mistakes}  # a conflict with one of these may only be its absence
        texts += [(key, text) for key, text in conflicts_in(config) if not spoiled & set(re.findall(r"\w+", text))]
        if not texts:
            return config, None
        hint = "`surefit schema --page` lists every key and its values"
        if len(texts) == 1:
            return config, Diagnosis("bad-config", texts[0][1], at=self.place(texts[0][0]), help=hint)
        saw = "\n".join(f"{self.place(key)}: {text}" for key, text in texts)
        return config, Diagnosis("bad-config", f"{self.name} has {len(texts)} mistakes", saw=saw, help=hint)

    def put(self, key: Key, value: Any, place: str) -> None:
        """Unless its section is not one, which `examine` reports."""
        if all(isinstance(self.at(key[:n]) or {}, dict) for n in range(1, len(key))):
            self.values, self.places[key] = _with_value(self.values, key, value), place

    def idle_keys(self) -> dict[Key, str]:
        """Returns the keys that are refused only because they would have no effect, each with the reason."""
        return dict(self.examine()[0].all_idle_keys())

    def remove(self, key: Key) -> None:
        self.values = without_key(self.values, key)

    def at(self, key: Key) -> Any:
        value: Any = self.values
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def place(self, key: Key) -> str:
        """Where it was written, or its section, or by an override a key inside it."""
        around = (self.places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.places)
        inside = (place for known, place in self.places.items() if key and known[: len(key)] == key)
        return next(chain(around, inside), self.name)

    def locate(self, diagnosis: Diagnosis) -> None:
        """Adds to its help the place of the first key that it names and that was written."""
        named = (tuple(dotted.split(".")) for dotted in re.findall(r"\b[a-z]+\.\w+", diagnosis.help))
        if key := next((key for key in named if key in self.places and self.places[key] != diagnosis.at), None):
            lines = diagnosis.help.split("\n")
            at = next(n for n, line in enumerate(lines) if ".".join(key) in line)
            lines[at] += f" ({self.places[key]})"
            diagnosis.help = "\n".join(lines)

    def _read_file(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
            if len(text) > MAX_BYTES:
                raise Diagnosis("bad-config", f"{path} is over the limit of 1 MiB for a config")
            if path.suffix.lower() == ".json":
                text = text.replace(b"\t", b" ")  # JSON may be indented with tabs, and is otherwise YAML
            self._note_places(root := yaml.compose(text, yaml.SafeLoader), (), count())
            values = construct(root, Takes.at(()))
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
            raise Diagnosis("bad-config", f"{path} holds no settings", help="it should hold lines of KEY: VALUE")
        self.values = values

    def _note_places(self, node: yaml.Node | None, key: Key, visits: Iterator[int]) -> None:
        if len(key) > MAX_DEPTH or next(visits) > MAX_VALUES:
            raise Diagnosis(
                "bad-config", f"{self.name} is over the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            )
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(name.value), name, child) for name, child in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(str(index), child, child) for index, child in enumerate(node.value)]
        said: dict[str, Any] = {}
        last = {name: start for name, start, _ in children}
        for name, start, child in children:
            place = f"{self.name} line {start.start_mark.line + 1}"
            if name in said and said[name] not in ("", child.value):  # an empty or equal value loses nothing
                self.repeats.append(Repeat((*key, name), self.places[*key, name], place))
            said[name], self.places[*key, name] = child.value, place
            self._note_places(child if start is last[name] else None, (*key, name), visits)

    def _override(self, override: str) -> None:
        dotted, equals, text = override.partition("=")
        key = tuple(dotted.strip().split("."))
        if not equals or not all(key):
            raise Diagnosis("bad-config", f"{override!r} is not KEY=VALUE", help="write it as train.steps=10")
        try:
            value = override_value(key, text)
            self.values = _with_value(self.values, key, value)
        except (yaml.YAMLError, RecursionError, ValueError, IndexError) as error:
            raise Diagnosis("bad-config", f"cannot apply {override!r}", saw=describe(error)) from error
        self.places = {known: place for known, place in self.places.items() if known[: len(key)] != key}
        self.places[key] = f"the override {override}"
        if key == ("parallel", "engine"):
            for own, engine in ENGINES_KEYS.items():
                if value != engine and not self.place(("parallel", own)).startswith("the override"):
                    self.values["parallel"].pop(own, None)
        if len(key) > 1 and isinstance(section := self.values[key[0]], dict):
            for other in replaced_by(key[0], {key[1]: section[key[1]]}, section):
                if not self.places.get((key[0], other), "").startswith("the override"):
                    self.remove((key[0], other))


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
