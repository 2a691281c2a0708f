"""Defines the rules that say what becomes of a key in another tool's file. A key with no rule is unknown."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Translated:
    """The value is copied to our `key`, or looked up in `choices` as lower-case text.

    A choice maps to our value, to a dict of several keys with their values, to None for no effect, or to another rule.
    """

    key: str
    choices: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Combined:
    """A translator reads this key together with others, to set our `key`. Its value must be of the type `kind`.

    With `via`, the value goes to that intermediate key, on which all files must agree.
    """

    key: str
    kind: Any = Any
    via: str = ""


@dataclass(frozen=True)
class NotNeeded:
    reason: str
    warns: bool = False


@dataclass(frozen=True)
class Unsupported:
    """False, 0 and the `off_values` leave the feature off. `stops` is true if it would change what is learned."""

    feature: str
    hint: str = "remove it"
    off_values: tuple[Any, ...] = ()
    stops: bool = True


Rule = Translated | Combined | NotNeeded | Unsupported
Rules = dict[str, Rule]  # A name is dotted, and * in it matches anything. A section's rule covers all keys in it.


def each(names: str, rule: Rule, prefix: str = "") -> Rules:
    return {prefix + name: rule for name in names.split()}


def within(section: str, rules: Rules) -> Rules:
    return {f"{section}.{name}": rule for name, rule in rules.items()}


def part_of(feature: str) -> NotNeeded:
    return NotNeeded(f"it only tunes {feature}")


def switch(key: str, meaning: Any = True) -> Translated:
    """Return the rule for a boolean key that has an effect only when it is true."""
    return Translated(key, {"true": meaning, "false": None})


def rule_for(name: str, rules: Rules) -> Rule | None:
    patterns = (rule for pattern, rule in rules.items() if "*" in pattern and fnmatchcase(name, pattern))
    return rules.get(name) or next(patterns, None)
