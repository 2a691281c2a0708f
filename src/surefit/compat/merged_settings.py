"""Gathers what several files say into one draft. Where two places disagree, neither wins: only an override does."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from surefit.config import Config, Draft
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note

OVERRIDE = "the override"
NOTHING = "it asks for nothing"  # why a switch that is off is not needed
AGAIN = "which gives it again"

# A default is a value that the tool takes when none is written.
Became = Literal["translated", "overruled", "not needed", "unsupported", "default"]


class Claim(NamedTuple):
    """A value, and the key that it follows from."""

    value: Any
    name: str
    written: Any
    place: str
    file: str

    def giving(self, value: Any) -> "Claim":
        return self._replace(value=value)

    @property
    def said(self) -> str:
        return f"{self.name} is {str(self.written)[:120]}"

    def __str__(self) -> str:
        return f"{self.place}: {self.said}"


class Outcome(NamedTuple):
    """What became of a key."""

    claim: Claim
    fate: Became
    detail: str


class Ledger:
    """A key is one of ours, dotted; or else a fact, which files only have to agree on."""

    def __init__(self, draft: Draft, first_wins: bool = False) -> None:
        """With `first_wins`, a disagreement is only a warning."""
        self.draft = draft
        self.first_wins = first_wins
        self.outcomes: dict[tuple[str, str], Outcome] = {}
        self.notes: list[Note] = []
        self.worked_out: list[str] = []  # how values follow from several keys
        self.autos: list[tuple[Claim, str]] = []  # each with the key that it follows
        self._claims: dict[str, list[Claim]] = {}
        self._defaults: dict[str, Claim] = {}
        self._faults: list[tuple[str, Diagnosis]] = []  # each with the key whose override would settle it

    @property
    def config(self) -> Config:
        """What is sound so far."""
        return self.draft.examine()[0]

    @property
    def faults(self) -> list[Diagnosis]:
        settled = {key for key, _ in self._faults if key and self.is_overridden(key)}
        settled |= {"train.batch_size"} if self.is_overridden("train.batch_tokens") else set()
        return [fault for key, fault in self._faults if key not in settled]

    def override(self, overrides: Sequence[str]) -> None:
        self.draft = self.draft.overridden(overrides)
        for key, claims in self._claims.items():
            now, is_ours = self.draft.at(tuple(key.split("."))), key.partition(".")[0] in Config.model_fields
            for claim in claims if is_ours else ():
                outcome = self.outcomes.get((claim.file, claim.name))
                if outcome and outcome.detail == key and plain(now) != plain(claim.value):
                    self.record(claim, "overruled", "by an override")

    def is_overridden(self, key: str) -> bool:
        path = tuple(key.split("."))
        is_given = path in self.draft.places or self.draft.at(path) is not None
        return is_given and self.draft.place(path).startswith(OVERRIDE)

    def held(self, key: str) -> Claim | None:
        """What stands for this key so far."""
        path = tuple(key.split("."))
        value, is_overridden = self.draft.at(path), self.is_overridden(key)
        if key in self._claims and not is_overridden:
            return self._claims[key][0]
        if value in (None, "auto") and not is_overridden:
            return None
        return Claim(value, key, value, self.draft.place(path), self.draft.name)

    def value(self, key: str, default: Any = None) -> Any:
        return held.value if (held := self.held(key)) else default

    def claims(self, key: str) -> list[Claim]:
        return self._claims.get(key, [])

    def claim(self, key: str, claim: Claim, settled_by: str = "") -> None:
        """For a fact, `settled_by` is the key of ours that follows from it."""
        held = self.held(key)
        if held and plain(held.value) != plain(claim.value):
            self.disagree(key, held, claim, settled_by)
            return
        self._claims.setdefault(key, [held] if held else []).append(claim)
        if not held and key.partition(".")[0] in Config.model_fields:
            self.draft.put(tuple(key.split(".")), claim.value, claim.place)

    def assume(self, key: str, value: Any, tool: str, reason: str = "") -> None:
        """A tool's own default. It is taken by `take_defaults`, unless something has set the key by then."""
        self._defaults[key] = Claim(value, key, value, reason or f"as in {tool}", tool)

    def take_defaults(self) -> None:
        for key, claim in self._defaults.items():
            if not self.held(key):
                self.claim(key, claim)
                self.record(claim, "default", f"{claim.value}" if "." in key else "")
        self._defaults.clear()

    def disagree(self, key: str, held: Claim, other: Claim, settled_by: str = "") -> None:
        if held.place.startswith(OVERRIDE):
            self.notes.append(Note(f"{held.place} overrules {other.place}, where {other.said}"))
            self.record(other, "overruled", f"by {held.place}")
        elif self.first_wins:
            self.warn(f"two places disagree on {key}, and the first is used: {held}; {other}")
            self.record(other, "overruled", f"by {held.place}")
        else:
            ours = settled_by or key
            hint = "make them agree" + f", or give {ours}=VALUE on the command line" * ("." in ours)
            fault = Diagnosis("bad-config", f"two places disagree on {key}", saw=f"{held}\n{other}", help=hint)
            self._faults.append((ours, fault))

    def record(self, claim: Claim, fate: Became, detail: str) -> None:
        self.outcomes[claim.file, claim.name] = Outcome(claim, fate, detail)

    def record_repeats(self, file: Draft) -> None:
        for key, earlier, later in file.repeats:
            claim = Claim(None, ".".join(key), None, earlier, file.name)
            detail = f"by {later.removeprefix(file.name).strip()}, {AGAIN}"
            self.outcomes[earlier, claim.name] = Outcome(claim, "overruled", detail)

    def set_aside(self, claim: Claim | None, reason: str, warns: bool = False) -> None:
        if claim:
            self.record(claim, "not needed", reason)
            if warns:
                self.warn(f"{claim}, which is not used: {reason}")

    def lacks(self, claim: Claim, feature: str, way_out: str, settled_by: str = "", stops: bool = True) -> None:
        self.record(claim, "unsupported", feature)
        if stops:
            fault = Diagnosis("unsupported", f"surefit lacks {feature}", at=claim.place, saw=claim.said, help=way_out)
            self._faults.append((settled_by, fault))
        else:
            self.warn(f"{claim}, but surefit lacks {feature}; the run goes on without, and learns the same")

    def refuse(self, fault: Diagnosis, settled_by: str = "") -> None:
        self._faults.append((settled_by, fault))

    def warn(self, text: str) -> None:
        self.notes.append(Note(text, warning=True))


def plain(value: Any) -> Any:
    """YAML reads 2e-5 as text."""
    with suppress(TypeError, ValueError):
        return float(value)
    return list(map(plain, value)) if isinstance(value, list | tuple) else value
