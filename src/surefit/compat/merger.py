"""Merges the settings of several files into one draft. If two places disagree, only an override can decide."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from surefit.config import Config, Draft
from surefit.config.load import OVERRIDE
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note

IS_OFF = "this value leaves it off"
REPEATED = "which gives it again"

# The status "default" marks a value that the other tool takes when none is written.
Status = Literal["translated", "overruled", "not needed", "unsupported", "default"]


class Setting(NamedTuple):
    """A setting is a value with its origin: the name, written value and place of the key that it comes from."""

    value: Any
    name: str
    written: Any
    place: str
    file: str

    def with_value(self, value: Any) -> "Setting":
        return self._replace(value=value)

    def as_path(self) -> str:
        """Look for the file from the working directory, as other tools do, and then beside the file that names it."""
        path = os.path.expanduser(self.value)  # noqa: PTH111 - pathlib fails on an unknown user
        beside = Path(self.file).parent / path
        return str(beside) if not os.path.exists(path) and os.path.isfile(beside) else path  # noqa: PTH110, PTH113

    @property
    def as_written(self) -> str:
        return f"{self.name} is {str(self.written)[:120]}"

    def __str__(self) -> str:
        return f"{self.place}: {self.as_written}"


class Outcome(NamedTuple):
    setting: Setting
    status: Status
    detail: str


class Merger:
    """Builds our config from other tools' settings, and records what became of each.

    A key here is one of ours, dotted, or an intermediate key such as "the micro-batch". Files must agree on an
    intermediate key too, but it is not written to the draft.
    """

    def __init__(self, draft: Draft, first_wins: bool = False) -> None:
        """With `first_wins`, a disagreement is only a warning."""
        self.draft = draft
        self.first_wins = first_wins
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.notes: list[Note] = []
        self.derivations: list[str] = []  # Each says how a value follows from several keys.
        self.autos: list[tuple[Setting, str]] = []  # Each is an `auto`, with our key that it follows.
        self._settings: dict[str, list[Setting]] = {}
        self._defaults: dict[str, Setting] = {}
        self._faults: list[tuple[str, Diagnosis]] = []  # Each has the key whose override would remove it.

    @property
    def config(self) -> Config:
        """This is the valid part of the config so far."""
        return self.draft.examine()[0]

    @property
    def faults(self) -> list[Diagnosis]:
        fixed = {key for key, _ in self._faults if key and self.is_overridden(key)}
        fixed |= {"train.batch_size"} if self.is_overridden("train.batch_tokens") else set()
        return [fault for key, fault in self._faults if key not in fixed]

    def override(self, overrides: Sequence[str]) -> None:
        self.draft = self.draft.overridden(overrides)
        for key, settings in self._settings.items():
            now, is_ours = self.draft.at(tuple(key.split("."))), key.partition(".")[0] in Config.model_fields
            for setting in settings if is_ours else ():
                outcome = self.outcomes.get((setting.file, setting.name))
                if outcome and outcome.detail == key and comparable(now) != comparable(setting.value):
                    self.record(setting, "overruled", "by an override")

    def is_overridden(self, key: str) -> bool:
        path = tuple(key.split("."))
        is_given = path in self.draft.places or self.draft.at(path) is not None
        return is_given and self.draft.place(path).startswith(OVERRIDE)

    def get(self, key: str) -> Setting | None:
        """Return the setting that is in force for this key so far."""
        path = tuple(key.split("."))
        value, is_overridden = self.draft.at(path), self.is_overridden(key)
        if key in self._settings and not is_overridden:
            return self._settings[key][0]
        if value in (None, "auto") and not is_overridden:
            return None
        return Setting(value, key, value, self.draft.place(path), self.draft.name)

    def value(self, key: str, default: Any = None) -> Any:
        return current.value if (current := self.get(key)) else default

    def settings_for(self, key: str) -> list[Setting]:
        return self._settings.get(key, [])

    def add(self, key: str, setting: Setting | None, fixed_by: str = "") -> None:
        """Set a key, unless it has a different value. For an intermediate key, `fixed_by` is our key that it sets."""
        if not setting:
            return
        current = self.get(key)
        if current and comparable(current.value) != comparable(setting.value):
            self.conflict(key, current, setting, fixed_by)
            return
        self._settings.setdefault(key, [current] if current else []).append(setting)
        if not current and key.partition(".")[0] in Config.model_fields:
            self.draft.put(tuple(key.split(".")), setting.value, setting.place)

    def add_file(self, key: str, named: Setting) -> None:
        """Set a key that names a file. Two spellings of one path do not conflict."""
        path, earlier = named.as_path(), self.value(key)
        is_same = isinstance(earlier, str | os.PathLike) and os.path.realpath(earlier) == os.path.realpath(path)
        self.add(key, named.with_value(earlier if is_same else path))

    def set_default(self, key: str, value: Any, tool: str, reason: str = "") -> None:
        """Note a tool's own default, which `apply_defaults` applies unless something has set the key by then."""
        self._defaults[key] = Setting(value, key, value, reason or f"as in {tool}", tool)

    def apply_defaults(self) -> None:
        for key, setting in self._defaults.items():
            if not self.get(key):
                self.add(key, setting)
                self.record(setting, "default", f"{setting.value}" if "." in key else "")
        self._defaults.clear()

    def conflict(self, key: str, current: Setting, other: Setting, fixed_by: str = "") -> None:
        if current.place.startswith(OVERRIDE):
            self.notes.append(Note(f"{current.place} overrules {other.place}, where {other.as_written}"))
            self.record(other, "overruled", f"by {current.place}")
        elif self.first_wins:
            self.warn(f"two places disagree on {key}, and the first is used: {current}; {other}")
            self.record(other, "overruled", f"by {current.place}")
        else:
            ours = fixed_by or key
            hint = "make them agree" + f", or give {ours}=VALUE on the command line" * ("." in ours)
            fault = Diagnosis("bad-config", f"two places disagree on {key}", saw=f"{current}\n{other}", help=hint)
            self._faults.append((ours, fault))

    def record(self, setting: Setting, status: Status, detail: str) -> None:
        self.outcomes[setting.file, setting.name] = Outcome(setting, status, detail)

    def record_repeats(self, file: Draft) -> None:
        for key, earlier, later in file.repeats:
            setting = Setting(None, ".".join(key), None, earlier, file.name)
            detail = f"by {later.removeprefix(file.name).strip()}, {REPEATED}"
            self.outcomes[earlier, setting.name] = Outcome(setting, "overruled", detail)

    def ignore(self, setting: Setting | None, reason: str, warns: bool = False) -> None:
        if setting:
            self.record(setting, "not needed", reason)
            if warns:
                self.warn(f"{setting}, which is not used: {reason}")

    def unsupported(self, setting: Setting, feature: str, hint: str, fixed_by: str = "", stops: bool = True) -> None:
        self.record(setting, "unsupported", feature)
        if stops:
            message = f"surefit does not support {feature}"
            fault = Diagnosis("unsupported", message, at=setting.place, saw=setting.as_written, help=hint)
            self._faults.append((fixed_by, fault))
        else:
            self.warn(f"{setting}, but surefit does not support {feature}; leaving it out does not change the training")

    def bad_config(self, message: str, at: str = "", fixed_by: str = "", help: str = "") -> None:
        self._faults.append((fixed_by, Diagnosis("bad-config", message, at=at, help=help)))

    def refuse(self, fault: Diagnosis) -> None:
        self._faults.append(("", fault))

    def warn(self, text: str) -> None:
        self.notes.append(Note(text, warning=True))


def comparable(value: Any) -> Any:
    """Return a value in a form that can be compared. YAML reads 2e-5 as text, so numbers become floats."""
    with suppress(TypeError, ValueError):
        return float(value)
    return list(map(comparable, value)) if isinstance(value, list | tuple) else value
