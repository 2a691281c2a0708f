"""What can become of a key in another tool's file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]  # by our dotted keys; a name with no dot is only compared between files


@dataclass(frozen=True)
class Translated:
    """`settings` raises KeyError for a value that has no counterpart. `auto` leaves `key` to the run's config."""

    key: str
    settings: Callable[[Any], Settings]


@dataclass(frozen=True)
class NotNeeded:
    reason: str


@dataclass(frozen=True)
class Unsupported:
    way_out: str


Fate = Translated | NotNeeded | Unsupported


def same(key: str) -> Translated:
    return Translated(key, lambda value: {key: value})


def one_of(key: str, meanings: dict[Any, Any]) -> Translated:
    """A meaning of None says nothing."""
    return Translated(key, lambda value: {} if meanings[value] is None else {key: meanings[value]})


def each(names: str, fate: Fate, prefix: str = "") -> dict[str, Fate]:
    return {prefix + name: fate for name in names.split()}
