"""Applies a tool's table of rules to each key of its file."""

from collections.abc import Collection, Iterator
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from surefit.compat.key_rules import Combined, NotNeeded, Rule, Rules, Translated, Unsupported, rule_for
from surefit.compat.merger import IS_OFF, Merger, Setting, comparable
from surefit.config import Draft
from surefit.config.sections import Key
from surefit.core.diagnoses import nearest

OFF = (False, "false", "no", "none", "off")
BOOLEANS = {"no": "false", "0": "false", "yes": "true", "1": "true"}
ALL_KEYS = "`surefit convert --page` lists all keys"


class KeyReader:
    """Applies the simple rules at once, and keeps each `Combined` key until a translator asks for it.

    `ignore_rest` reports the keys that no translator asked for, so that none is dropped silently.
    """

    def __init__(
        self, merger: Merger, file: Draft, rules: Rules, at: Key = (), values: Any = None, autos: bool = False
    ) -> None:
        """Read the whole file, or the `values` of the section `at`. With `autos`, `auto` follows our config."""
        self.merger = merger
        self.autos: set[str] = set()
        self.rules = rules
        self._settings: dict[str, Setting] = {}
        self._unread: set[str] = set()
        merger.record_repeats(file)
        entries = list(_entries(file.values if values is None else values, rules, ()))
        self.written = {".".join(path) for path, _ in entries}
        for path, value in entries:
            name = ".".join(path)
            setting = Setting(value, ".".join((*at, name)), value, file.place((*at, *path)), file.name)
            rule = rule_for(name, rules)
            if autos and isinstance(rule, Translated | Combined) and _word(value) == "auto":
                self.autos.add(name)
                merger.autos.append((setting, rule.key))
                merger.record(setting, "translated", rule.key)
            elif isinstance(rule, Combined):
                self._keep(name, rule, setting)
            elif rule:
                self.apply(rule, setting)
            else:
                self.unknown(name, setting)

    def __getitem__(self, name: str) -> Setting | None:
        assert isinstance(rule_for(name, self.rules), Combined), name
        self._unread.discard(name)
        return self._settings.get(name)

    def value(self, name: str, default: Any = None) -> Any:
        return setting.value if (setting := self[name]) else default

    def first(self, *names: str) -> Setting | None:
        """Return the first of these synonyms that is set, and report the others as not needed."""
        settings = [setting for name in names if (setting := self[name])]
        for other in settings[1:]:
            self.merger.ignore(other, f"{settings[0].name} is given")
        return settings[0] if settings else None

    def enabled(self, name: str) -> Setting | None:
        """Return the key if it is set to a true value."""
        if (setting := self[name]) and not setting.value:
            self.merger.ignore(setting, IS_OFF)
        return setting if setting and setting.value else None

    def forward(self, *names: str) -> None:
        """Copy the value of each of these keys, unchanged, to our key that its rule names."""
        for name in names:
            if isinstance(rule := rule_for(name, self.rules), Combined):
                self.merger.add(rule.key, self[name])

    def with_prefix(self, prefix: str) -> dict[str, Setting]:
        names = [name for name in self._settings if name.startswith(prefix)]
        return {name.removeprefix(prefix): setting for name in names if (setting := self[name])}

    def ignore(self, reason: str, *names: str) -> None:
        """Report as not needed the keys that begin with one of these names, and that no translator asked for."""
        for name in sorted(name for name in self._unread if name.startswith(names)):
            self.merger.ignore(self[name], reason)

    def ignore_rest(self, reason: str) -> None:
        self.ignore(reason, "")

    def apply(self, rule: Rule, setting: Setting) -> None:
        merger = self.merger
        match rule:
            case NotNeeded(reason, warns):
                merger.ignore(setting, reason, warns and not is_off(setting.value))
            case Unsupported() if _is_disabled(setting.value, rule):
                merger.ignore(setting, IS_OFF)
            case Unsupported(feature, hint, _, stops):
                merger.unsupported(setting, feature, hint, stops=stops)
            case Translated(key, None):
                merger.record(setting, "translated", key)
                merger.add(key, setting)
            case Translated():
                self._choose(rule, setting)

    def _choose(self, rule: Translated, setting: Setting) -> None:
        merger, choices, word = self.merger, rule.choices or {}, _word(setting.value)
        word = word if word in choices else BOOLEANS.get(word, word)
        meaning = choices.get(word)
        if word not in choices or isinstance(meaning, Unsupported):
            usable = [choice for choice, other in choices.items() if not isinstance(other, Unsupported)]
            hint = f"use {', '.join(usable)}" if word in choices else one_of(word, usable)
            hint += f"\nor give {rule.key}=VALUE on the command line" * ("." in rule.key)
            merger.unsupported(setting, meaning.feature if meaning else f"{setting.name} {word[:60]}", hint, rule.key)
        elif meaning is None or isinstance(meaning, NotNeeded):
            self.apply(meaning or NotNeeded(IS_OFF), setting)
        else:
            settings = meaning if isinstance(meaning, dict) else {rule.key: meaning}
            merger.record(setting, "translated", rule.key)
            for key, value in settings.items():
                merger.add(key, setting.with_value(value), rule.key)

    def _keep(self, name: str, rule: Combined, setting: Setting) -> None:
        lenient = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
        try:
            setting = setting.with_value(TypeAdapter(rule.kind, config=lenient).validate_python(setting.value))
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
            message = f"{setting.name} {reason}, but is {str(setting.value)[:80]!r}"
            self.merger.bad_config(message, setting.place)
            return
        self.merger.record(setting, "translated", rule.key)
        self._settings[name] = setting
        if rule.via:
            self.merger.add(rule.via, setting, rule.key)
        else:
            self._unread.add(name)

    def is_section(self, name: str) -> bool:
        return _is_section(name, self.rules)

    def unknown(self, name: str, setting: Setting) -> None:
        """Handle a key that has no rule in the table."""
        if not self.is_section(name):
            known = {".".join(key.split(".")[: name.count(".") + 1]) for key in self.rules if "*" not in key}
            self.refuse_unknown(setting, nearest(name, known), ALL_KEYS)
        elif is_off(setting.value):
            self.merger.ignore(setting, IS_OFF)
        else:
            message = f"{setting.name} should be a section of keys, not {str(setting.value)[:80]!r}"
            self.merger.bad_config(message, setting.place, help=ALL_KEYS)

    def refuse_unknown(self, setting: Setting, match: str | None, hint: str) -> None:
        message = f"unknown key {setting.name}" + (f"; did you mean {match}?" if match else "")
        self.merger.bad_config(message, setting.place, help=hint)


def is_off(value: Any) -> bool:
    return _word(value) in OFF


def one_of(word: str, known: Collection[str]) -> str:
    """Return a hint for a value that is not among the known ones."""
    return f"did you mean {match}?" if (match := nearest(word, known)) else f"use {', '.join(known)}"


def _entries(values: dict[Any, Any], rules: Rules, path: Key) -> Iterator[tuple[Key, Any]]:
    """Yield the path and value of each key, except those with an empty value, which count as unset."""
    for key, value in values.items():
        inner = (*path, str(key))
        if isinstance(value, dict) and _is_section(".".join(inner), rules):
            yield from _entries(value, rules, inner)
        elif not _is_empty(value):
            yield inner, value


def _is_empty(value: Any) -> bool:
    inside = value.values() if isinstance(value, dict) else value
    return all(map(_is_empty, inside)) if isinstance(value, dict | list) else value in (None, "")


def _is_section(name: str, rules: Rules) -> bool:
    return any(known.startswith(f"{name}.") for known in rules)


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _is_disabled(value: Any, rule: Unsupported) -> bool:
    if isinstance(value, dict) and "enabled" in value:
        value = value["enabled"]
    return is_off(value) or comparable(value) in (0, *rule.off_values) or _word(value) in rule.off_values
