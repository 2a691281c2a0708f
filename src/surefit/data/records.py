"""Turns a row of a known format into a record: what it says, before any template or tokenizer."""

import math
import re
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from surefit.data.conversations import Conversation, Message, conversation, renamed, role_of
from surefit.data.formats import Shape, look_up
from surefit.data.places import BadRow
from surefit.data.values import as_list, as_text, parsed

VERDICTS = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Tokenized:
    input_ids: list[int]
    labels: list[int] | None
    attention_mask: list[int]


@dataclass(frozen=True)
class Preferred:
    chosen: Conversation
    rejected: Conversation


@dataclass(frozen=True)
class Rated:
    conversation: Conversation
    score: float


@dataclass(frozen=True)
class Asked:
    conversation: Conversation  # with no answer
    text: str | None  # the prompt, unless the row has it as messages
    columns: dict[str, Any]
    had_answer: bool


@dataclass(frozen=True)
class Segments:
    texts: list[tuple[str, bool]]  # each with whether it is supervised


Record = Conversation | Tokenized | Segments | Preferred | Rated | Asked | str


def record_of(row: dict[str, Any], shape: Shape) -> Record:
    fields = _Fields(row, shape)
    match shape.format:
        case "text":
            return fields.text("text")
        case "tokens":
            return fields.tokenized()
        case "segments":
            return fields.segments()
        case "chat":
            return fields.whole(as_list(fields["messages"], shape.columns["messages"]), "messages", context=0)
        case "alpaca":
            return fields.exchange(fields.text("instruction"), "output")
        case "preference":
            return fields.preferred()
        case "scored":
            return fields.rated()
        case "prompts":
            return fields.asked()
    return fields.answered("target")


@dataclass(frozen=True)
class _Fields:
    row: dict[str, Any]
    shape: Shape

    def __getitem__(self, name: str) -> Any:
        value = look_up(self.row, self.shape.columns[name]) if name in self.shape.columns else None
        if self.shape.turns and name in ("messages", "source", "target", "chosen", "rejected"):
            return renamed(parsed(value, name) if name == "messages" else value, self.shape.turns)
        return value

    def text(self, name: str, required: bool = True) -> str:
        return as_text(self[name], self.shape.columns.get(name, name), required)

    def whole(self, turns: list[Any], name: str, context: int) -> Conversation:
        return conversation(turns, self.shape.columns[name], self.text("system", False), self["tools"], context)

    def answered(self, name: str) -> Conversation:
        """The source, and the answer that this field holds."""
        prompt, answer = self["source"], self[name]
        if not isinstance(prompt, list):
            if self["tools"]:
                raise BadRow("tools need a prompt that is a list of messages", self.shape.columns["tools"])
            if self.shape.format == "pairs" or not isinstance(answer, list | dict):
                return self.exchange(self.text("source"), name)
            prompt = [{"role": "user", "content": self.text("source")}]
        if not isinstance(answer, list):
            answer = [answer if isinstance(answer, dict) else {"role": "assistant", "content": self.text(name)}]
        elif answer[: len(prompt)] == prompt:
            answer = answer[len(prompt) :]
        return self.whole(prompt + answer, "source", len(prompt))

    def exchange(self, asked: str, name: str, answer: str | None = None) -> Conversation:
        question: Message = {"role": "user", "content": asked}
        if (context := self.text("input", required=False)).strip():
            question["input"] = context
        system = self.text("system", required=False)
        opening = [{"role": "system", "content": system}] if system.strip() else []
        reply = {"role": "assistant", "content": self.text(name) if answer is None else answer}
        return Conversation([*opening, *self._history(), question, reply], field=self.shape.columns[name])

    def preferred(self) -> Preferred:
        sides = {name: self[name] for name in ("chosen", "rejected")}
        if all(isinstance(turns, list) and turns and role_of(turns[0]) != "assistant" for turns in sides.values()):
            sides = {name: self._after_prompt(turns, name) for name, turns in sides.items()}
            chosen, rejected = sides.values()
            same = [one == other for one, other in zip(chosen[:-1], rejected[:-1], strict=False)]
            context = [*same, False].index(False)
            return Preferred(*(self.whole(turns, name, context) for name, turns in sides.items()))
        if "source" in self.shape.columns:
            return Preferred(*map(self.answered, sides))
        texts = {name: self.text(name) for name in sides}
        prompt = _shared_prompt(*texts.values())
        return Preferred(*(self.exchange(prompt, name, text[len(prompt) :]) for name, text in texts.items()))

    def _after_prompt(self, turns: list[Any], name: str) -> list[Any]:
        """A whole conversation, with any turns that only the prompt has. A prompt that is text just names it."""
        prompt = self["source"]
        if not isinstance(prompt, list) or (prompt and role_of(prompt[-1]) == "assistant" and prompt[0] == turns[0]):
            return turns
        for start in range(len(prompt)):
            if prompt[start:] == turns[: len(prompt) - start]:
                return prompt[:start] + turns
        if not prompt or prompt == turns[1 : len(prompt) + 1]:
            return turns
        if role_of(prompt[-1]) == "user":
            raise BadRow(f"{name} opens with another question than the prompt's", self.shape.columns[name])
        return prompt + turns

    def rated(self) -> Rated:
        column, text = self.shape.columns["score"], self.text("score").strip().lower()
        try:
            score = VERDICTS[text] if text in VERDICTS else float(text)
        except ValueError:
            score = math.nan
        if not math.isfinite(score):
            raise BadRow(f"{column} should be a number such as 2.5, or true or false, but is {text[:80]!r}", column)
        if "target" in self.shape.columns:
            return Rated(self.answered("target"), score)
        if isinstance(turns := self["source"], list):
            return Rated(self.whole(turns, "source", len(turns) - 1), score)
        return Rated(self.exchange("", "source"), score)

    def asked(self) -> Asked:
        turns, had_answer = self["source"], False
        if isinstance(turns, list):
            had_answer = bool(turns) and role_of(turns[-1]) == "assistant"
            turns = turns[:-1] if had_answer else turns
            if not turns:
                raise BadRow("the prompt has no turn to answer", self.shape.columns["source"])
            whole = self.whole([*turns, {"role": "assistant", "content": "?"}], "source", len(turns))
        elif self["tools"]:
            raise BadRow("tools need a prompt that is a list of messages", self.shape.columns["tools"])
        else:
            whole = self.exchange(self.text("source"), "source", "?")
        others = {name: value for name, value in self.row.items() if name.strip().lower() != "prompt"}
        question = whole.messages[-2]
        text = None if isinstance(turns, list) else "\n\n".join(filter(None, map(question.get, ("content", "input"))))
        return Asked(replace(whole, messages=whole.messages[:-1]), text, others, had_answer)

    def segments(self) -> Segments:
        column = self.shape.columns["segments"]
        parts = as_list(self["segments"], column)
        if not all(isinstance(part, dict) and part.get("label") in (True, False) for part in parts):
            raise BadRow("each segment should be an object with a text, and a label that is true or false", column)
        return Segments([(as_text(part.get("text"), column, required=False), part["label"]) for part in parts])

    def tokenized(self) -> Tokenized:
        lists, columns = {}, self.shape.columns
        for name, column in columns.items():
            if self[name] is not None or name == "input_ids":
                lists[name] = as_list(self[name], column)
                if not lists[name] or not all(isinstance(item, int) for item in lists[name]):
                    raise BadRow(f"{column} should be a list of whole numbers", column)
        ids, labels = lists.pop("input_ids"), lists.pop("labels", None)
        for name, mask in lists.items():
            if len(mask) != len(ids):
                raise BadRow(f"{name} has {len(mask)} entries for {len(ids)} tokens", columns[name])
        real = lists.pop("attention_mask", [1] * len(ids))
        for name, mask in lists.items():
            if labels and len(labels) != len(mask):
                raise BadRow(f"{name} has {len(mask)} entries for {len(labels)} labels", columns[name])
            labels = [label if keep else -100 for label, keep in zip(labels or ids, mask, strict=True)]
        return Tokenized(ids, labels, real)

    def _history(self) -> list[Message]:
        turns = []
        for pair in as_list(self["history"] or [], "history"):
            if not isinstance(pair, list) or len(pair) != 2:
                raise BadRow("history should be a list of [instruction, output] pairs", self.shape.columns["history"])
            turns += [
                {"role": role, "content": as_text(text, self.shape.columns["history"])}
                for role, text in zip(("user", "assistant"), pair, strict=True)
            ]
        return turns


def _shared_prompt(chosen: str, rejected: str) -> str:
    """Of two whole texts: up to the last "Assistant:" that they share, as in HH-RLHF, or else the last whole word."""
    shared = commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]])  # noqa: RUF071 - these are texts, not paths
    found = re.match(r".*\nAssistant:", shared, re.S) or re.match(r".*\S(?=\s)", shared, re.S)
    return found[0] if found else ""
