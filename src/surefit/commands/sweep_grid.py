"""Turns the arguments of `surefit sweep` into the overrides of each of its runs."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import yaml

from surefit.core.diagnoses import Diagnosis

MAX_RUNS = 256
EXAMPLE = "list a key's values in brackets, as in 'optimizer.lr=[1e-4,3e-4]'"


class Grid(NamedTuple):
    shared: list[str]  # the overrides that every run has
    keys: list[str]
    runs: dict[str, list[str]]  # each run's own overrides, by the name of its folder


def grid_of(arguments: Sequence[str], takes_list: Callable[[str], bool]) -> Grid:
    """A list is an axis, unless the key takes a list itself: its axis is then a list of lists."""
    shared, axes = [], dict[str, list[str]]()
    for argument in arguments:
        key, _, text = (part.strip() for part in argument.partition("="))
        if not text.startswith("[") or takes_list(argument):
            shared.append(argument)
        elif key in axes or key == "output":
            raise Diagnosis("bad-config", f"{key} is given twice" if key in axes else "a sweep names its own outputs")
        else:
            axes[key] = _items(argument, text)
    if (size := math.prod(map(len, axes.values()))) < 2 or size > MAX_RUNS:
        message = f"this sweep has {size:,} run{'s' * (size != 1)}, and needs from 2 to {MAX_RUNS}"
        hint = f"{EXAMPLE}; for a key that takes a list, give a list of lists" if size < 2 else ""
        raise Diagnosis("bad-config", message, help=hint)
    names = [[f"{key.rpartition('.')[2]}-{name}" for name in _names(values)] for key, values in axes.items()]
    overrides = [[f"{key}={value}" for value in values] for key, values in axes.items()]
    runs = {"_".join(name): list(own) for name, own in zip(product(*names), product(*overrides), strict=True)}
    return Grid(shared, list(axes), runs)


def _items(argument: str, text: str) -> list[str]:
    """Return each value as it was typed, so that it is read as a single override's would be."""
    try:
        (sequence,) = yaml.compose_all(text, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        hint = f"{EXAMPLE}, with the quotes if it has spaces"
        raise Diagnosis("bad-config", f"cannot read the list in {argument!r}", help=hint) from error
    items = [text[node.start_mark.index : node.end_mark.index] for node in sequence.value]
    if len(set(items)) < len(items):
        raise Diagnosis("bad-config", f"{argument!r} lists a value twice")
    return items


def _names(values: list[str]) -> list[str]:
    names = [re.sub(r"[^\w.+-]+", "-", value.rstrip("/").rpartition("/")[2]).strip("-")[:30] for value in values]
    are_distinct = len({name.lower() for name in names}) == len(names)
    return names if are_distinct else [f"{number}-{name}" for number, name in enumerate(names, 1)]
