"""Gives each key of another tool's file its fate, by that tool's table."""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from surefit.compat.key_rules import Combined, Fate, NotNeeded, Table, Translated, Unsupported, fate_of
from surefit.compat.merged_settings import NOTHING, Claim, Ledger, plain
from surefit.config import Draft
from surefit.config.errors import Key
from surefit.core.diagnoses import Diagnosis, nearest

OFF = (False, "false", "no", "none", "off")
ALL_KEYS = "`surefit convert --page` has all keys"


class Given:
    """The keys that are left to rules. Whatever no rule asks for is reported by `close`, so that none is lost."""

    def __init__(
        self, ledger: Ledger, file: Draft, table: Table, at: Key = (), values: Any = None, autos: bool = False
    ) -> None:
        """Reads the `values` that lie `at` that place, or the whole file. With `autos`, `auto` follows our config."""
        self.ledger = ledger
        self.autos: set[str] = set()
        self.table = table
        self._claims: dict[str, Claim] = {}
        self._unasked: set[str] = set()
        ledger.record_repeats(file)
        entries = list(_entries(file.values if values is None else values, table, ()))
        self.written = {".".join(path) for path, _ in entries}
        for path, value in entries:
            name = ".".join(path)
            claim = Claim(value, ".".join((*at, name)), value, file.place((*at, *path)), file.name)
            fate = fate_of(name, table)
            if autos and isinstance(fate, Translated | Combined) and _word(value) == "auto":
                self.autos.add(name)
                ledger.autos.append((claim, fate.key))
                ledger.record(claim, "translated", fate.key)
            elif isinstance(fate, Combined):
                self._keep(name, fate, claim)
            elif fate:
                self.apply(fate, claim)
            else:
                self.unknown(name, claim)

    def __getitem__(self, name: str) -> Claim | None:
        assert isinstance(fate_of(name, self.table), Combined), name
        self._unasked.discard(name)
        return self._claims.get(name)

    def value(self, name: str, default: Any = None) -> Any:
        return claim.value if (claim := self[name]) else default

    def first(self, *names: str) -> Claim | None:
        """Of keys that say one thing. The others are set aside."""
        claims = [claim for name in names if (claim := self[name])]
        for other in claims[1:]:
            self.ledger.set_aside(other, f"{claims[0].name} is given")
        return claims[0] if claims else None

    def on(self, name: str) -> Claim | None:
        if (claim := self[name]) and not claim.value:
            self.ledger.set_aside(claim, NOTHING)
        return claim if claim and claim.value else None

    def pass_on(self, *names: str) -> None:
        """Each as it is, to its key."""
        for name in names:
            fate = fate_of(name, self.table)
            if (claim := self[name]) and isinstance(fate, Combined):
                self.ledger.claim(fate.key, claim)

    def under(self, section: str) -> dict[str, Claim]:
        names = [name for name in self._claims if name.startswith(section)]
        return {name.removeprefix(section): claim for name in names if (claim := self[name])}

    def set_aside(self, reason: str, *names: str) -> None:
        """Those that no rule has asked for, and that begin with one of these."""
        for name in sorted(name for name in self._unasked if name.startswith(names)):
            self.ledger.set_aside(self[name], reason)

    def close(self, reason: str) -> None:
        self.set_aside(reason, "")

    def apply(self, fate: Fate, claim: Claim) -> None:
        ledger = self.ledger
        match fate:
            case NotNeeded(reason, warns):
                ledger.set_aside(claim, reason, warns and not is_off(claim.value))
            case Unsupported() if _is_idle(claim.value, fate):
                ledger.set_aside(claim, NOTHING)
            case Unsupported(feature, way_out, _, stops):
                ledger.lacks(claim, feature, way_out, stops=stops)
            case Translated(key, None):
                ledger.record(claim, "translated", key)
                ledger.claim(key, claim)
            case Translated():
                self._choose(fate, claim)

    def _choose(self, fate: Translated, claim: Claim) -> None:
        ledger, choices, word = self.ledger, fate.choices or {}, _word(claim.value)
        word = (
            {"no": "false", "0": "false", "yes": "true", "1": "true"}.get(word, word) if word not in choices else word
        )
        meaning = choices.get(word)
        if word not in choices or isinstance(meaning, Unsupported):
            usable = [choice for choice, other in choices.items() if not isinstance(other, Unsupported)]
            hint = f"use {', '.join(usable)}" if word in choices else one_of(word, usable)
            hint += f"\nor give {fate.key}=VALUE on the command line" * ("." in fate.key)
            ledger.lacks(claim, meaning.feature if meaning else f"{claim.name} {word[:60]}", hint, fate.key)
        elif meaning is None or isinstance(meaning, NotNeeded):
            self.apply(meaning or NotNeeded(NOTHING), claim)
        else:
            settings = meaning if isinstance(meaning, dict) else {fate.key: meaning}
            ledger.record(claim, "translated", fate.key)
            for key, value in settings.items():
                ledger.claim(key, claim.giving(value), fate.key)

    def _keep(self, name: str, fate: Combined, claim: Claim) -> None:
        lenient = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
        try:
            claim = claim.giving(TypeAdapter(fate.kind, config=lenient).validate_python(claim.value))
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            message = f"{claim.name} {reason}, but is {str(claim.value)[:80]!r}"
            self.ledger.refuse(Diagnosis("bad-config", message, at=claim.place))
            return
        self.ledger.record(claim, "translated", fate.key)
        self._claims[name] = claim
        if fate.fact:
            self.ledger.claim(fate.fact, claim, fate.key)
        else:
            self._unasked.add(name)

    def is_section(self, name: str) -> bool:
        return _is_section(name, self.table)

    def unknown(self, name: str, claim: Claim) -> None:
        """Deal with a key that has no fate in the table."""
        if not self.is_section(name):
            known = {".".join(key.split(".")[: name.count(".") + 1]) for key in self.table if "*" not in key}
            self.refuse_unknown(claim, nearest(name, known), ALL_KEYS)
        elif is_off(claim.value):
            self.ledger.set_aside(claim, NOTHING)
        else:
            message = f"{claim.name} should be a section of keys, not {str(claim.value)[:80]!r}"
            self.ledger.refuse(Diagnosis("bad-config", message, at=claim.place, help=ALL_KEYS))

    def refuse_unknown(self, claim: Claim, match: str | None, hint: str) -> None:
        message = f"unknown key {claim.name}" + (f"; did you mean {match}?" if match else "")
        self.ledger.refuse(Diagnosis("bad-config", message, at=claim.place, help=hint))


def is_off(value: Any) -> bool:
    return _word(value) in OFF


def one_of(word: str, known: Collection[str]) -> str:
    """Help for a value that is none of them."""
    return f"did you mean {match}?" if (match := nearest(word, known)) else f"use {', '.join(known)}"


def _entries(values: dict[Any, Any], table: Table, path: Key) -> Iterator[tuple[Key, Any]]:
    """An empty value is unset."""
    for key, value in values.items():
        inner = (*path, str(key))
        if isinstance(value, dict) and _is_section(".".join(inner), table):
            yield from _entries(value, table, inner)
        elif not _is_empty(value):
            yield inner, value


def _is_empty(value: Any) -> bool:
    inside = value.values() if isinstance(value, dict) else value
    return all(map(_is_empty, inside)) if isinstance(value, dict | list) else value in (None, "")


def _is_section(name: str, table: Table) -> bool:
    return any(known.startswith(f"{name}.") for known in table)


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _is_idle(value: Any, fate: Unsupported) -> bool:
    if isinstance(value, dict) and "enabled" in value:
        value = value["enabled"]
    return is_off(value) or plain(value) == 0 or plain(value) in fate.idle or _word(value) in fate.idle
