"""What can become of a key in another tool's file. A key that is in no table is unknown."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Translated:
    """The value becomes that of `key`, unless there are `choices`.

    Those go by the value as text, in lower case. Each is our value, several of our keys with theirs, None to say
    nothing, or another fate.
    """

    key: str
    choices: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Combined:
    """Translated too, by a rule that reads it beside other keys. It must be of this `kind`.

    With a `fact`, other files may state the same thing under that name, and must agree.
    """

    key: str
    kind: Any = Any
    fact: str = ""


@dataclass(frozen=True)
class NotNeeded:
    reason: str
    warns: bool = False


@dataclass(frozen=True)
class Unsupported:
    """False, 0 and the `idle` values leave the feature off. It `stops` the run if it would change what is learned."""

    feature: str
    way_out: str = "remove it"
    idle: tuple[Any, ...] = ()
    stops: bool = True


Fate = Translated | Combined | NotNeeded | Unsupported
Table = dict[str, Fate]  # by dotted name, in which * stands for anything. A section's fate is that of all in it.


def each(names: str, fate: Fate, prefix: str = "") -> Table:
    return {prefix + name: fate for name in names.split()}


def within(section: str, table: Table) -> Table:
    return {f"{section}.{name}": fate for name, fate in table.items()}


def switch(key: str, meaning: Any = True) -> Translated:
    """Off, it says nothing."""
    return Translated(key, {"true": meaning, "false": None})


def fate_of(name: str, table: Table) -> Fate | None:
    patterns = (fate for pattern, fate in table.items() if "*" in pattern and fnmatchcase(name, pattern))
    return table.get(name) or next(patterns, None)
