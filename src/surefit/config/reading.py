"""From a YAML file or a dict, plus KEY=VALUE overrides, to a `Config` or to every mistake with its line."""

import copy
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self, get_args

import yaml
from pydantic import BaseModel, ValidationError

from surefit.config.schema import ALTERNATIVES, ENGINES_KEYS, Config
from surefit.config.sections import Section
from surefit.diagnoses import Diagnosis, describe, nearest

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
Key = tuple[str, ...]

MAX_BYTES = 1 << 20
MAX_VALUES = 50_000
MAX_DEPTH = 32
# What takes the place of a required value that is missing or wrong. It reads as a Hub id, which no early check follows.
STAND_IN = "not/given"

# What people type from habit.
OTHER_NAMES = {
    "optimizer.lr": "learning_rate",
    "optimizer.clip": "max_grad_norm gradient_clipping",
    "adapter.rank": "r lora_r",
    "adapter.alpha": "lora_alpha",
    "adapter.targets": "target_modules lora_target_modules",
    "data.max_length": "sequence_len max_seq_length",
    "train.epochs": "num_epochs num_train_epochs",
    "train.recompute": "gradient_checkpointing",
    "objective.group_size": "num_generations",
    "objective.max_new_tokens": "max_completion_length response_length",
    "objective.kl_weight": "kl_coef",
    "objective.passes": "num_ppo_epochs ppo_epochs num_iterations",
    "objective.loss": "loss_type",
    "output": "output_dir",
}
# Settings of generation that would draw answers from one distribution while training scores another.
TRUNCATING = ("top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size", "num_beams")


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
            draft = cls(dict(source))
        else:
            draft = cls({}, str(source))
            draft._read_file(Path(os.path.expanduser(source)))  # noqa: PTH111 - pathlib fails on an unknown user
        return draft.overridden(overrides)

    def overridden(self, overrides: Sequence[str]) -> Self:
        """A copy."""
        draft = type(self)(copy.deepcopy(self.values), self.name, dict(self.places))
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
            mistakes = _mistakes(error, self.values)
            config = _what_is_left(self.values, mistakes)
        texts = list(mistakes.items())
        spoiled = {key[:2][-1] for key in mistakes}  # a conflict with one of these may only be its absence
        texts += [(key, text) for key, text in _conflicts(config) if not spoiled & set(re.findall(r"\w+", text))]
        if not texts:
            return config, None
        hint = "docs/config.md lists every key and its values"
        if len(texts) == 1:
            return config, Diagnosis("bad-config", texts[0][1], at=self.place(texts[0][0]), help=hint)
        saw = "\n".join(f"{self.place(key)}: {text}" for key, text in texts)
        return config, Diagnosis("bad-config", f"{self.name} has {len(texts)} mistakes", saw=saw, help=hint)

    def put(self, key: Key, value: Any, place: str) -> None:
        """Unless its section is not one, which `examine` reports."""
        if all(isinstance(self.at(key[:n]) or {}, dict) for n in range(1, len(key))):
            self.values, self.places[key] = _with_value(self.values, key, value), place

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
            raise Diagnosis("bad-config", f"{path} holds no settings", help="it should hold lines of KEY: VALUE")
        self.values = values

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
        said: dict[str, Any] = {}
        for name, start, child in children:
            place = f"{self.name} line {start.start_mark.line + 1}"
            is_harmless = said.get(name) in ("", child.value)  # it was left empty, or is only repeated
            said[name] = child.value
            if (earlier := self.places.get((*key, name))) and not is_harmless:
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
                if value != engine and not self.place(("parallel", own)).startswith("the override"):
                    self.values["parallel"].pop(own, None)
        for section, *pair in ALTERNATIVES:
            if len(key) > 1 and key[0] == section and key[1] in pair and value is not None:
                other = pair[1 - pair.index(key[1])]
                if not self.places.get((section, other), "").startswith("the override"):
                    self.values[section].pop(other, None)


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


def _what_is_left(values: dict[str, Any], mistakes: Iterable[Key]) -> Config:
    wrong = {key[:2] for key in mistakes}
    left: dict[str, Any] = {"model": {"name": STAND_IN}, "data": {"train": STAND_IN}, "output": STAND_IN}
    for name, value in values.items():
        if isinstance(value, dict) and (str(name),) not in wrong:
            sound = {key: each for key, each in value.items() if (name, str(key)) not in wrong and each is not None}
            left[name] = left.get(name, {}) | sound
        elif value is not None and not any(key[:1] == (str(name),) for key in wrong):
            left[name] = value
    return Config.model_validate(left, context="conflicts later")


def _conflicts(config: Config) -> Iterator[tuple[Key, str]]:
    for name, section in config:
        if isinstance(section, Section):
            yield from (((name, *key.split(".")), f"{name}: {text}") for key, text in section.conflicts())
    yield from ((tuple(key.split(".")), text) for key, text in config.conflicts())


def _mistakes(error: ValidationError, values: dict[str, Any]) -> dict[Key, str]:
    found: dict[Key, list[Any]] = {}
    for detail in error.errors():
        if detail["type"] == "default_factory_not_called":  # it only follows from another mistake
            continue
        key = _written_key(detail["loc"], values)
        if detail["type"] == "missing":
            key = (*key, str(detail["loc"][-1]))
        elif detail["type"] == "invalid_key":  # such as YAML's `no`, whose location is 0
            key = (*_written_key(detail["loc"][:-1], values), str(detail["input"]))
        found.setdefault(key, []).append(detail)
    return {key: _explain(key, details) for key, details in found.items()}


def _written_key(location: Sequence[int | str], values: Any) -> Key:
    """Pydantic's location without the names that it gives to the arms of a union."""
    key: list[str] = []
    for part in location:
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if in_list or (isinstance(values, dict) and part in values):
            key.append(str(part))
            values = values[part]
    return tuple(key)


def _explain(key: Key, details: list[Any]) -> str:
    dotted, first = ".".join(key), details[0]
    if first["type"] == "missing":
        return f"{dotted} is required"
    if first["type"] in ("extra_forbidden", "invalid_key"):
        return f"unknown key {dotted}{_suggest(key)}"
    if first["type"] == "model_type":
        return f"{dotted} should be a section of keys, not {first['input']!r}"
    reasons = [detail["msg"].removeprefix("Value error, ").removeprefix("Input ") for detail in details]
    reason = ", or ".join(dict.fromkeys(reasons))
    return f"{dotted} {reason}, but is {str(first['input'])[:80]!r}"


def _suggest(key: Key) -> str:
    if key[0] == "objective" and key[-1] in TRUNCATING:
        return (
            f": under {key[-1]}, answers would not come from the distribution that is scored, and the policy would"
            " profit from a negative KL; lower objective.temperature instead"
        )
    if key == ("objective", "beta"):
        return ": it is DPO's; under PPO and GRPO the KL's weight is objective.kl_weight"
    if key == ("stages",):
        return ": stages stand at the top of a config that is given as a file or a dict"
    if ours := next((ours for ours, theirs in OTHER_NAMES.items() if key[-1] in theirs.split()), None):
        return f"; did you mean {ours}?"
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
