"""Recognises a format from its columns, and turns a row of that format into a record."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from surefit.data.conversations import Conversation, Message, conversation
from surefit.data.places import BadRow
from surefit.data.values import as_list, as_text
from surefit.diagnoses import Diagnosis


@dataclass(frozen=True)
class Tokenized:
    input_ids: list[int]
    labels: list[int] | None
    attention_mask: list[int]


Record = Conversation | Tokenized | str

# For each format, in the order tried: its fields, and the columns that each is found under.
REQUIRED: dict[str, dict[str, list[str]]] = {
    "tokens": {"input_ids": ["input_ids"]},
    "chat": {"messages": ["messages", "conversations", "conversation"]},
    "alpaca": {"instruction": ["instruction"], "output": ["output", "response"]},
    "pairs": {
        "source": ["prompt", "source", "question", "user_input", "input"],
        "target": ["completion", "target", "answer", "response", "output"],
    },
    "text": {"text": ["text"]},
}
OPTIONAL: dict[str, dict[str, list[str]]] = {
    "tokens": {name: [name] for name in ("labels", "attention_mask", "completion_mask", "assistant_masks")},
    "chat": {"system": ["system"], "tools": ["tools", "functions"]},
    "alpaca": {"input": ["input", "context"], "system": ["system"], "history": ["history"]},
    "pairs": {"system": ["system"], "tools": ["tools"]},
    "text": {},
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
FIELD_SYNONYMS = {"prompt": "source", "completion": "target", "conversations": "messages"}


def _plain(column: str) -> str:
    return column.strip().lower()


@dataclass(frozen=True)
class Shape:
    """A format, and the column that holds each of its fields."""

    format: str
    columns: dict[str, str]

    def unused(self, columns: Iterable[str]) -> list[str]:
        used = {_plain(part) for column in self.columns.values() for part in (column, column.partition(".")[0])}
        return [column for column in columns if _plain(column) not in used]

    def refuse_renamed(self, columns: list[str]) -> None:
        """For columns that the first rows did not have."""
        for key, names in (REQUIRED[self.format] | OPTIONAL[self.format]).items():
            if renamed := [column for column in columns if _plain(column) in names]:
                message = f"this row has {renamed[0]}, where the source's first rows are read by {self.columns[key]}"
                raise BadRow(message, renamed[0], help="use one name throughout, or list the files as separate sources")

    def record(self, row: dict[str, Any]) -> Record:
        values = {name: look_up(row, column) for name, column in self.columns.items()}
        if self.format == "text":
            return as_text(values["text"], self.columns["text"])
        if self.format == "tokens":
            return self._tokenized(values)
        system = self._text(values, "system", required=False)
        if self.format == "chat":
            name = self.columns["messages"]
            return conversation(as_list(values["messages"], name), name, system, values["tools"])
        if self.format == "pairs" and isinstance(values["source"], list):
            return self._conversational_pair(values, system)
        if self.format == "pairs" and values["tools"]:
            raise BadRow("tools need a prompt that is a list of messages", self.columns["tools"])
        asked, answered = ("instruction", "output") if self.format == "alpaca" else ("source", "target")
        question: Message = {"role": "user", "content": self._text(values, asked)}
        if (context := self._text(values, "input", required=False)).strip():
            question["input"] = context
        answer = {"role": "assistant", "content": self._text(values, answered)}
        opening = [{"role": "system", "content": system}] if system.strip() else []
        return Conversation([*opening, *self._history(values), question, answer], field=self.columns[answered])

    def _text(self, values: dict[str, Any], name: str, required: bool = True) -> str:
        return as_text(values.get(name), self.columns.get(name, name), required)

    def _conversational_pair(self, values: dict[str, Any], system: str) -> Conversation:
        prompt, completion = values["source"], values["target"]
        if not isinstance(completion, list):
            completion = [{"role": "assistant", "content": self._text(values, "target")}]
        return conversation(prompt + completion, self.columns["source"], system, values["tools"], len(prompt))

    def _history(self, values: dict[str, Any]) -> list[Message]:
        turns = []
        for pair in as_list(values.get("history") or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise BadRow("history should be a list of [instruction, output] pairs", self.columns["history"])
            turns += [
                {"role": role, "content": as_text(text, self.columns["history"])}
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        return turns

    def _tokenized(self, values: dict[str, Any]) -> Tokenized:
        lists = {}
        for name, value in values.items():
            if value is not None or name == "input_ids":
                lists[name] = as_list(value, self.columns[name])
                if not lists[name] or not all(isinstance(item, int) for item in lists[name]):
                    raise BadRow(f"{self.columns[name]} should be a list of whole numbers", self.columns[name])
        ids, labels = lists.pop("input_ids"), lists.pop("labels", None)
        for name, mask in lists.items():
            if len(mask) != len(ids):
                raise BadRow(f"{name} has {len(mask)} entries for {len(ids)} tokens", self.columns[name])
        real = lists.pop("attention_mask", [1] * len(ids))
        for name, mask in lists.items():
            if labels and len(labels) != len(mask):
                raise BadRow(f"{name} has {len(mask)} entries for {len(labels)} labels", self.columns[name])
            labels = [label if keep else -100 for label, keep in zip(labels or ids, mask, strict=True)]
        return Tokenized(ids, labels, real)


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


def match(columns: Iterable[str], format: str, fields: dict[str, str]) -> Shape | None:
    present = {_plain(column) for column in columns}
    fields = {FIELD_SYNONYMS.get(name, name): column for name, column in fields.items()}
    if not all({_plain(column), _plain(column.partition(".")[0])} & present for column in fields.values()):
        return None
    free = present - {_plain(column) for column in fields.values()}
    for name in REQUIRED if format == "auto" else [format]:
        wanted = REQUIRED[name] | OPTIONAL[name]
        found = {key: [column for column in names if column in free] for key, names in wanted.items()}
        partners = [pair for pair in PARTNERS if set(pair) <= free]
        if name == "pairs" and len(partners) == 1 and not {"source", "target"} & fields.keys():
            found["source"], found["target"] = ([column] for column in partners[0])
        found |= {key: [column] for key, column in fields.items()}
        if fields.keys() <= wanted.keys() and all(found[key] for key in REQUIRED[name]):
            for key, rivals in found.items():
                if len(rivals) > 1:
                    message = f"the columns {' and '.join(rivals)} could each be the {key}"
                    raise Diagnosis("ambiguous-data", message, help=f"choose in data.fields, as {{{key}: {rivals[0]}}}")
            # An optional column may first appear far down a file.
            return Shape(name, {key: (rivals or wanted[key])[0] for key, rivals in found.items()})
    return None


def recognise(columns: list[str], format: str, fields: dict[str, str], at: str) -> Shape:
    if shape := match(columns, format, fields):
        return shape
    names = list(REQUIRED) if format == "auto" else [format]
    needs = "; ".join(f"{name} needs {' and '.join(REQUIRED[name])}" for name in names)
    hint = f"{needs}\nname your columns in data.fields, as {{source: translation.en, target: translation.de}}"
    if {"chosen", "rejected"} <= {_plain(column) for column in columns}:
        hint = "these are preference rows; to fine-tune on the preferred answers set data.fields to {target: chosen}"
    raise Diagnosis(
        "unknown-format",
        "the columns fit no known format" if format == "auto" else f"the columns do not fit the {format} format",
        at=at,
        saw=f"columns: {', '.join(columns)[:300]}" + (f"\ndata.fields: {fields}" if fields else ""),
        help=hint,
    )
