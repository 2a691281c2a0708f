"""Reads a YAML file or a dict, plus KEY=VALUE overrides, into a `Config`, or reports every mistake with its line."""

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

from surefit.config.errors import mistakes_in, valid_part
from surefit.config.parallel import ENGINE_KEYS
from surefit.config.saved_config import is_saved_config
from surefit.config.schema import Config, replaced_by
from surefit.config.sections import DEFER_CONFLICTS, Key, Section, without_key
from surefit.config.yaml_values import KeyTypes, construct, override_value
from surefit.core.diagnoses import Diagnosis, describe

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32
OVERRIDE = "the override"  # The place of a value from the command line begins with this.


class Repeat(NamedTuple):
    """A section of a file gives this key twice, with different values, at these two places."""

    key: Key
    earlier: str
    later: str


@dataclass
class Draft:
    """A draft holds settings that have not been validated, and the place where each was written."""

    values: dict[str, Any]
    name: str = "the config"
    places: dict[Key, str] = field(default_factory=dict)
    repeats: list[Repeat] = field(default_factory=list)

    @classmethod
    def read(cls, source: ConfigSource, overrides: Sequence[str] = (), last_wins: bool = False) -> Self:
        """Refuse a key that is given twice, unless `last_wins` is set, as it is for other tools' files."""
        if isinstance(source, Config):
            draft = cls(source.as_given())
        elif isinstance(source, Mapping):
            draft = cls(dict(source))
        else:
            draft = cls({}, str(source))
            draft._read_file(Path(os.path.expanduser(source)))  # noqa: PTH111 - pathlib fails on an unknown user
        if not last_wins:
            draft.refuse_repeats()
        if is_saved_config(draft.values):  # This comes before the overrides, which count even at a default value.
            draft.values = Config.explicit_keys_in(draft.values)
        return draft.overridden(overrides)

    def refuse_repeats(self) -> None:
        for key, earlier, later in self.repeats:
            message = f"{'.'.join(key)} is given twice"
            raise Diagnosis("bad-config", message, at=f"{earlier} and {later}", help="keep one of them")

    def overridden(self, overrides: Sequence[str]) -> Self:
        """Return a copy with the overrides applied."""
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
        """Return the valid part of the config, which can be checked further, and a diagnosis of every mistake."""
        try:
            config, mistakes = Config.model_validate(self.values, context=DEFER_CONFLICTS), {}
        except ValidationError as error:
            mistakes = mistakes_in(error, self.values)
            config = valid_part(self.values, mistakes)
        texts = list(mistakes.items())
        dropped = {key[:2][-1] for key in mistakes}  # A conflict that names one of these may be due to its absence.
        for section, key, reason in config.across_sections(Section.faults):
            text = f"{section}: {reason}" if section else reason
            if not dropped & set(re.findall(r"\w+", text)):
                texts.append((key, text))
        if not texts:
            return config, None
        hint = "`surefit schema --page` lists every key and its values"
        if len(texts) == 1:
            return config, Diagnosis("bad-config", texts[0][1], at=self.place(texts[0][0]), help=hint)
        saw = "\n".join(f"{self.place(key)}: {text}" for key, text in texts)
        return config, Diagnosis("bad-config", f"{self.name} has {len(texts)} mistakes", saw=saw, help=hint)

    def put(self, key: Key, value: Any, place: str) -> None:
        """Set a value, unless its parent is not a section, which `examine` reports."""
        if all(isinstance(self.at(key[:n]) or {}, dict) for n in range(1, len(key))):
            self.values, self.places[key] = _with_value(self.values, key, value), place

    def unused_keys(self) -> dict[Key, str]:
        """Return the keys that are refused only because they would have no effect, each with the reason."""
        return {key: reason for _, key, reason in self.examine()[0].across_sections(lambda each: each.unused_keys())}

    def remove(self, key: Key) -> None:
        self.values = without_key(self.values, key)

    def at(self, key: Key) -> Any:
        value: Any = self.values
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def place(self, key: Key) -> str:
        """Say where the key was written, or else its section, or else a key inside it that an override set."""
        around = (self.places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.places)
        inside = (place for known, place in self.places.items() if key and known[: len(key)] == key)
        return next(chain(around, inside), self.name)

    def locate(self, diagnosis: Diagnosis) -> None:
        """Add to the diagnosis's help the place of the first key that it names and that the user wrote."""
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
                text = text.replace(b"\t", b" ")  # JSON may be indented with tabs, and is otherwise valid YAML.
            self._note_places(root := yaml.compose(text, yaml.SafeLoader), (), count())
            values = construct(root, KeyTypes.at(()))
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
            raise Diagnosis("bad-config", f"{path} contains no settings", help="write them as lines of KEY: VALUE")
        self.values = values

    def _note_places(self, node: yaml.Node | None, key: Key, visits: Iterator[int]) -> None:
        if len(key) > MAX_DEPTH or next(visits) > MAX_VALUES:
            limit = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise Diagnosis("bad-config", f"{self.name} is over the limit of {limit}")
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(name.value), name, child) for name, child in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(str(index), child, child) for index, child in enumerate(node.value)]
        seen: dict[str, Any] = {}
        last = {name: start for name, start, _ in children}
        for name, start, child in children:
            place = f"{self.name} line {start.start_mark.line + 1}"
            if name in seen and seen[name] not in ("", child.value):  # An empty or equal value loses nothing.
                self.repeats.append(Repeat((*key, name), self.places[*key, name], place))
            seen[name], self.places[*key, name] = child.value, place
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
        self.places[key] = f"{OVERRIDE} {override}"
        if key == ("parallel", "engine"):
            for name, engine in ENGINE_KEYS.items():
                if value != engine and not self.place(("parallel", name)).startswith(OVERRIDE):
                    self.values["parallel"].pop(name, None)
        if len(key) > 1 and isinstance(section := self.values[key[0]], dict):
            for other in replaced_by(key[0], {key[1]: section[key[1]]}, section):
                if not self.places.get((key[0], other), "").startswith(OVERRIDE):
                    self.remove((key[0], other))


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    return Draft.read(source, overrides).validate()


def _with_value(values: Any, key: Key, value: Any) -> Any:
    """Return a copy, so that a section shared through a YAML anchor changes in one place only."""
    if not key:
        return value
    if isinstance(values, list):
        changed = list(values)
        changed[int(key[0])] = _with_value(values[int(key[0])], key[1:], value)
        return changed
    if values is not None and not isinstance(values, dict):
        raise ValueError(f"{values!r} is a value, not a section with a key {key[0]!r}")
    return {**(values or {}), key[0]: _with_value((values or {}).get(key[0]), key[1:], value)}
