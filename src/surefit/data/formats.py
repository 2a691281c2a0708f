"""Recognises a format from its columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from surefit.config import DataConfig
from surefit.config.data import Turns, placeholders
from surefit.data.places import BadRow
from surefit.diagnoses import Diagnosis

# Where rows that are judged or answered hold their prompt. They often have several of these; the first counts.
PROMPTS = [
    *("prompt", "question", "user_input", "query", "problem", "instruction"),
    *("conversations", "conversation", "messages", "input"),
]
ANSWERS = ["completion", "target", "answer", "response", "output"]
AROUND_PROMPT = {"system": ["system"], "tools": ["tools"], "input": ["input", "context"]}

# For each format: its fields, and the columns that each is found under.
REQUIRED: dict[str, dict[str, list[str]]] = {
    "tokens": {"input_ids": ["input_ids"]},
    "chat": {"messages": ["messages", "conversations", "conversation"]},
    "alpaca": {"instruction": ["instruction"], "output": ["output", "response"]},
    "pairs": {"source": ["prompt", "source", "question", "user_input", "input"], "target": ANSWERS},
    "text": {"text": ["text"]},
    "segments": {"segments": ["segments"]},
    "preference": {name: [name, f"{name}_response"] for name in ("chosen", "rejected")},
    "scored": {"source": [*PROMPTS, "text"], "score": ["score", "label", "reward", "rating"]},
    "prompts": {"source": [*PROMPTS, "source", "text"]},
}
OPTIONAL: dict[str, dict[str, list[str]]] = {
    "tokens": {name: [name] for name in ("labels", "attention_mask", "completion_mask", "assistant_masks")},
    "chat": {"system": ["system"], "tools": ["tools", "functions"]},
    "alpaca": {"input": ["input", "context"], "system": ["system"], "history": ["history"]},
    "pairs": {"system": ["system"], "tools": ["tools"]},
    "text": {},
    "segments": {},
    "preference": {"source": PROMPTS} | AROUND_PROMPT,
    "scored": {"target": ANSWERS} | AROUND_PROMPT,
    "prompts": AROUND_PROMPT,
}
UNTEMPLATED = ("text", "tokens", "segments")
ALIGNMENT = ("preference", "scored", "prompts")
# What to say of rows that another objective reads.
OTHER_USES = {
    "preference": "these are preference rows: set objective.type to dpo or reward, or fine-tune on the preferred"
    " answers with data.fields {target: chosen}",
    "scored": "these are scored rows: set objective.type to reward, or to dpo with objective.loss kto",
}
# Where more columns could be a pair's, as when `source` says where a row came from, these go together.
PARTNERS = [
    ("prompt", "completion"),
    ("prompt", "response"),
    ("source", "target"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
]
FIELD_SYNONYMS = {"prompt": "source", "completion": "target", "conversations": "messages", "label": "score"}


def _plain(column: str) -> str:
    return column.strip().lower()


@dataclass(frozen=True)
class Shape:
    """A format, and the column that holds each of its fields."""

    format: str
    columns: dict[str, str]
    turns: Turns | None = None
    unread: frozenset[str] = frozenset()  # fields that the format has, and the config has no place for

    def read_by(self, data: DataConfig) -> "Shape":
        unread = {"system"} if data.turns and data.turns.drop_system else set()
        if data.prompt and self.format != "chat":
            unread |= {"history"} | ({"input"} - set(placeholders(data.prompt.format)))
            unread |= set() if data.prompt.system_format else {"system"}
        columns = {key: column for key, column in self.columns.items() if key not in unread}
        return Shape(self.format, columns, data.turns, frozenset(unread & self.columns.keys()))

    @property
    def is_alpaca(self) -> bool:
        """Whether its rows are written in the Alpaca prompt."""
        asks_by = _plain(self.columns.get("source", ""))
        return self.format == "alpaca" or (self.format in ALIGNMENT and asks_by == "instruction")

    def unused(self, columns: Iterable[str]) -> list[str]:
        used = {_plain(part) for column in self.columns.values() for part in (column, column.partition(".")[0])}
        return [column for column in columns if _plain(column) not in used]

    def refuse_renamed(self, columns: list[str]) -> None:
        """For columns that the first rows did not have."""
        for key, names in (REQUIRED[self.format] | OPTIONAL[self.format]).items():
            if key in self.columns and (renamed := [column for column in columns if _plain(column) in names]):
                message = f"this row has {renamed[0]}, where the source's first rows are read by {self.columns[key]}"
                raise BadRow(message, renamed[0], help="use one name throughout, or list the files as separate sources")


def look_up(row: Any, column: str) -> Any:
    """A column by name in any letter case, or a dotted path into nested objects."""
    if not isinstance(row, dict):
        return None
    if column in row:
        return row[column]
    plain = {_plain(name): value for name, value in row.items()}
    if _plain(column) in plain or "." not in column:
        return plain.get(_plain(column))
    outer, _, inner = column.partition(".")
    return look_up(plain.get(_plain(outer)), inner)


def match(columns: Iterable[str], formats: Sequence[str], fields: dict[str, str]) -> Shape | None:
    """The first of these formats that the columns fit."""
    present = {_plain(column) for column in columns}
    fields = {FIELD_SYNONYMS.get(name, name): column for name, column in fields.items()}
    if not all({_plain(column), _plain(column.partition(".")[0])} & present for column in fields.values()):
        return None
    free = present - {_plain(column) for column in fields.values()}
    for name in formats:
        wanted = REQUIRED[name] | OPTIONAL[name]
        found = {key: [column for column in names if column in free] for key, names in wanted.items()}
        partners = [pair for pair in PARTNERS if set(pair) <= free]
        if name == "pairs" and len(partners) == 1 and not {"source", "target"} & fields.keys():
            found["source"], found["target"] = ([column] for column in partners[0])
        found |= {key: [column] for key, column in fields.items()}
        if fields.keys() <= wanted.keys() and all(found[key] for key in REQUIRED[name]):
            if name in ALIGNMENT:
                found = _with_one_prompt(found, fields)
            for key, rivals in found.items():
                if len(rivals) > 1:
                    message = f"the columns {' and '.join(rivals)} could each be the {key}"
                    raise Diagnosis("ambiguous-data", message, help=f"choose in data.fields, as {{{key}: {rivals[0]}}}")
            # An optional column may first appear far down a file.
            return Shape(name, {key: (rivals or wanted[key])[0] for key, rivals in found.items()})
    return None


def _with_one_prompt(found: dict[str, list[str]], fields: dict[str, str]) -> dict[str, list[str]]:
    """A prompt or an answer that has no column lies within another. Only an instruction has an input."""
    found = found | {"source": found["source"][:1]}
    has_input = "input" in fields or list(map(_plain, found["source"])) == ["instruction"]
    absent = {key for key in ("source", "target") if not found.get(key)} | (set() if has_input else {"input"})
    return {key: rivals for key, rivals in found.items() if key not in absent}


def recognise(columns: list[str], formats: Sequence[str], fields: dict[str, str], at: str) -> Shape:
    if shape := match(columns, formats, fields):
        return shape
    needs = "; ".join(
        f"{name} needs {' and '.join(REQUIRED[name])}".replace("source", "prompt" if name in ALIGNMENT else "source")
        for name in formats
    )
    example = "{prompt: my_question}" if formats[0] in ALIGNMENT else "{source: translation.en, target: translation.de}"
    hint = f"{needs}\nname your columns in data.fields, as {example}"
    if other := match(columns, [name for name in OTHER_USES if name not in formats], {}):
        hint = OTHER_USES[other.format]
    several = len(formats) > 1
    raise Diagnosis(
        "unknown-format",
        "the columns fit no format that this objective reads"
        if several
        else f"the columns do not fit the {formats[0]} format",
        at=at,
        saw=f"columns: {', '.join(columns)[:300]}" + (f"\ndata.fields: {fields}" if fields else ""),
        help=hint,
    )
