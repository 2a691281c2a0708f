"""What can become of a key in another tool's file."""

from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]  # by our dotted keys; a name with no dot is only compared between files


@dataclass(frozen=True)
class Translated:
    """The value becomes that of `key`, unless there are `choices`. `auto` leaves `key` to the run's config."""

    key: str
    choices: dict[str, Settings] | None = None  # by the value as text, in lower case


@dataclass(frozen=True)
class NotNeeded:
    reason: str


@dataclass(frozen=True)
class Unsupported:
    way_out: str


Fate = Translated | NotNeeded | Unsupported


def one_of(key: str, meanings: dict[str, Any]) -> Translated:
    """A meaning of None says nothing."""
    return Translated(key, {word: {} if meaning is None else {key: meaning} for word, meaning in meanings.items()})


def each(names: str, fate: Fate, prefix: str = "") -> dict[str, Fate]:
    return {prefix + name: fate for name in names.split()}
