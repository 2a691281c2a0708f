"""Merges the files that a config names into it. Where two places disagree, neither wins: only an override does."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from surefit.compat import accelerate, deepspeed
from surefit.compat.fates import Fate, NotNeeded, Translated
from surefit.config import Draft
from surefit.diagnoses import Diagnosis, nearest
from surefit.events import Emit, Note

# An accelerate file may name a DeepSpeed one, so it comes first.
FILES = {"accelerate_config": accelerate.KEYS, "deepspeed_config": deepspeed.KEYS}
FACTORS = ("micro-batch", "accumulation")


class Claim(NamedTuple):
    value: Any
    written: str  # as KEY is VALUE
    place: str


def take_in_files(draft: Draft, emit: Emit) -> list[Diagnosis]:
    merger = _Merger(draft, emit)
    for key, fates in FILES.items():
        parallel = draft.values.get("parallel")
        if isinstance(parallel, dict) and isinstance(path := parallel.get(key), str | os.PathLike):
            try:
                merger.take(Draft.read(path), fates)
            except Diagnosis as unreadable:
                merger.faults.append(unreadable)
            del draft.values["parallel"][key]
    return merger.finish()


class _Merger:
    def __init__(self, draft: Draft, emit: Emit) -> None:
        self.faults: list[Diagnosis] = []
        self._draft = draft
        self._emit = emit
        self._claims: dict[str, Claim] = {}
        self._autos: dict[str, str] = {}

    def take(self, file: Draft, fates: dict[str, Fate]) -> None:
        idle: dict[str, list[str]] = {}
        for name, value, fate in _entries(file.values, fates, ""):
            claim = Claim(value, f"{name} is {value}", file.place(tuple(name.split("."))))
            if isinstance(fate, NotNeeded):
                idle.setdefault(fate.reason, []).append(name)
            elif isinstance(fate, Translated) and value == "auto":
                self._autos[name] = fate.key
            elif isinstance(fate, Translated):
                self._translate(fate, claim)
            elif fate:
                self._refuse(f"{name} is not supported", claim.place, fate.way_out)
            elif any(known.startswith(f"{name}.") for known in fates):
                self._refuse(f"{name} should be a section of keys, not {value!r}", claim.place, "")
            else:
                known = {".".join(key.split(".")[: name.count(".") + 1]) for key in fates}
                match = nearest(name, known)
                self._refuse(f"unknown key {name}" + (f"; did you mean {match}?" if match else ""), claim.place, "")
        for reason, names in idle.items():
            self._emit(Note(f"{file.name}: not needed, since {reason}: {', '.join(names)}"))

    def finish(self) -> list[Diagnosis]:
        """What takes more than one key to judge."""
        for precision in ("bf16", "fp16"):
            if (off := self._claims.get(precision)) and (on := self._held("train.precision")) and on.value == precision:
                self._settle("train.precision", on, off)
        if "bf16" in self._claims and "fp16" in self._claims and not self._held("train.precision"):
            self._claim("train.precision", self._claims["bf16"]._replace(value="fp32"))
        self._compare_batches()
        config = self._draft.examine()[0] if self._autos else None
        for name, key in self._autos.items():
            if "." in key:
                value = reduce(getattr, key.split("."), config)
                self._emit(Note(f"{name}: auto follows {key}, which is {'unset' if value is None else value}"))
        return self.faults

    def _compare_batches(self) -> None:
        """Beside DeepSpeed's own train_batch_size, its factors are only hints."""
        factors = [self._claims[name] for name in FACTORS if name in self._claims]
        if not factors:
            return
        batch, written = self._held("train.batch_size"), " and ".join(factor.written for factor in factors)
        if not batch and not self._held("train.batch_tokens"):
            hint = "set train.batch_size to the examples of a step, over all ranks"
            self._refuse(f"{written}, but nothing says how large a whole step is", factors[0].place, hint)
            return
        numbers = [_plain(claim.value) for claim in (batch, *factors) if claim]
        is_ours = (
            batch and "train.batch_size" not in self._claims and all(isinstance(n, float) and n > 0 for n in numbers)
        )
        if batch and is_ours and numbers[0] % math.prod(numbers[1:]):
            self._settle("train.batch_size", batch, factors[0]._replace(written=written))
        else:
            self._emit(Note(f"{written}: not needed, since train.micro_batch_tokens cuts a step"))

    def _translate(self, fate: Translated, claim: Claim) -> None:
        settings = fate.choices.get(str(claim.value).strip().lower()) if fate.choices else {fate.key: claim.value}
        if settings is None:
            self._refuse(
                f"{claim.written}, which is not supported", claim.place, f"use {' or '.join(fate.choices or ())}"
            )
        for key, value in (settings or {}).items():
            self._claim(key, claim._replace(value=value))
            if (held := self._held(key)) and held.value != value:
                break  # a stage goes with its engine

    def _claim(self, key: str, claim: Claim) -> None:
        held = self._held(key)
        # Offloading the weights takes the optimizer along, and files ask for each by a key of its own.
        both_offloads = key in self._claims and held and {str(held.value), str(claim.value)} == {"optimizer", "all"}
        if held and not both_offloads and _plain(held.value) != _plain(claim.value):
            self._settle(key, held, claim)
        elif not held or (both_offloads and claim.value == "all"):
            self._claims[key] = claim
            if "." in key:
                self._draft.put(tuple(key.split(".")), claim.value, claim.place)

    def _held(self, key: str) -> Claim | None:
        section, _, name = key.partition(".")
        values = self._draft.values.get(section)
        value = values.get(name) if isinstance(values, dict) else None
        if key in self._claims or value in (None, "auto"):
            return self._claims.get(key)
        return Claim(value, f"{key} is {value}", self._draft.place((section, name)))

    def _settle(self, key: str, held: Claim, other: Claim) -> None:
        if held.place.startswith("the override"):
            self._emit(Note(f"{held.place} overrules {other.place}, where {other.written}"))
            return
        saw = "\n".join(f"{claim.place}: {claim.written}" for claim in (held, other))
        hint = "make them agree" + f", or give {key}=VALUE on the command line" * ("." in key)
        self.faults.append(Diagnosis("bad-config", f"two places disagree on {key}", saw=saw, help=hint))

    def _refuse(self, message: str, place: str, hint: str) -> None:
        self.faults.append(Diagnosis("bad-config", message, at=place, help=hint))


def _entries(values: dict[Any, Any], fates: dict[str, Fate], prefix: str) -> Iterator[tuple[str, Any, Fate | None]]:
    """An empty value is unset."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and any(known.startswith(f"{name}.") for known in fates):
            yield from _entries(value, fates, f"{name}.")
        elif value not in (None, "", {}, []):
            yield name, value, fates.get(name)


def _plain(value: Any) -> Any:
    """YAML reads 2e-5 as text."""
    with suppress(TypeError, ValueError):
        return float(value)
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
