"""Renders a conversation with a chat template, and finds where each part of it lies in the text.

A part is located by marking it and rendering again, not by searching. That also shows what the template leaves out.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from surefit.data.formats.conversations import REASONING_KEYS, Message
from surefit.data.row_location import BadRow
from surefit.data.tokenization.chat_template import ChatTemplate, common_prefix_length

TOOLS = -1  # the turn number of a tool definition
TEXT, REASONING = "text", "reasoning"
_PROBE = "\ue000"  # private use: no template treats it specially
_MARK = re.compile(r"~\^(\d+)\^~")  # plain ASCII, which passes through JSON and Python's repr unchanged
_BARE_TAGS = re.compile(r"^\s*<think>\s*(</think>)?")

Span = tuple[int, int]


class Piece(NamedTuple):
    """This is one part of a conversation: a turn's text or reasoning, a call's name or argument, or a tool."""

    turn: int
    name: str
    number: int  # its position among the pieces of its turn
    text: str


@dataclass
class Rendering:
    template: ChatTemplate
    messages: list[Message]
    tools: list[Any]
    is_prompt: bool = False
    _ends: dict[int, int | None] = field(default_factory=dict)

    @cached_property
    def text(self) -> str:
        return self.template.render(self.messages, self.tools, self.is_prompt)

    def prompt_for(self, index: int) -> "Rendering":
        """Return what the model reads at inference when it is to write that turn."""
        return Rendering(self.template, self.messages[:index], self.tools, is_prompt=True)

    def through(self, index: int) -> "Rendering":
        """Return the conversation as it is written when that turn is its last."""
        is_whole = index == len(self.messages) - 1 and not self.is_prompt
        return self if is_whole else Rendering(self.template, self.messages[: index + 1], self.tools)

    def start_of(self, index: int) -> int:
        """Return where the turn's content begins."""
        message = self.messages[index]
        return common_prefix_length(self.text, self._with(index, message | {"content": _PROBE + message["content"]}))

    def end_of(self, index: int) -> int | None:
        """Return where the turn's content ends, or the name of its last call; None if that is left out."""
        if index not in self._ends:
            message = self.messages[index]
            if calls := message.get("tool_calls"):
                function = calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + _PROBE}
                marked = message | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
            else:
                marked = message | {"content": message["content"] + _PROBE}
            changed = self._with(index, marked)
            self._ends[index] = None if changed == self.text else common_prefix_length(self.text, changed)
        return self._ends[index]

    def _with(self, index: int, message: Message) -> str:
        messages = [*self.messages[:index], message, *self.messages[index + 1 :]]
        return self.template.render(messages, self.tools, self.is_prompt)

    @cached_property
    def places(self) -> dict[Piece, Span | None]:
        """Return the character span of each piece, or None for a piece that is not in the text in full.

        For a name or an argument, both bounds are its end. A text whose beginning is left out starts at -1.
        """
        marking = _Marking(self.messages, self.tools)
        found = self._all_at_once(marking)
        if found is None:  # the marks change what the template does, so each is tried alone
            found = {mark: at for mark in marking.marks if (at := self._alone(mark)) is not None}
        places: dict[Piece, Span | None] = {}
        for number, piece in enumerate(marking.pieces):
            end = found.get(2 * number + 1)
            start = found.get(2 * number, -1) if piece.name in (TEXT, REASONING) else end
            places[piece] = None if start is None or end is None else (start, end)
        return places

    def _all_at_once(self, marking: "_Marking") -> dict[int, int] | None:
        parts = _MARK.split(self.template.probe(marking.messages, marking.tools, self.is_prompt))
        if "".join(parts[::2]) != self.text:
            return None
        found, at = dict[int, int](), 0
        for text, mark in zip(parts[::2], parts[1::2], strict=False):
            at += len(text)
            found.setdefault(int(mark), at)
        return found

    def _alone(self, mark: int) -> int | None:
        marking = _Marking(self.messages, self.tools, mark)
        changed = self.template.render(marking.messages, marking.tools, self.is_prompt)
        if changed == self.text:
            return None
        before, _, after = changed.partition(_mark_text(mark))
        if after and not self.text.startswith(before) and self.text.endswith(after):
            return len(self.text) - len(after)
        return common_prefix_length(self.text, before)

    def left_out(self, index: int) -> Piece | None:
        """Return the first piece before that turn which the model has to read, and which is not in the text.

        A template may rewrite earlier answers: it may drop their reasoning, and what they said beside a call.
        """
        for piece, place in self.places.items():
            if piece.turn < index and not (place and place[0] >= 0):
                turn = self.messages[piece.turn] if piece.turn != TOOLS else {}
                is_spare = piece.name == REASONING or (piece.name == TEXT and (place or "tool_calls" in turn))
                if turn.get("role") != "assistant" or not is_spare:
                    return piece
        return None

    def left_out_error(self, piece: Piece, field: str) -> BadRow:
        hint = "remove that from the row, name another template in data.chat_template"
        if piece.turn == TOOLS:
            return BadRow(f"the chat template leaves out the {piece.name}", field, hint)
        turn = self.messages[piece.turn]
        name = "text beside a tool call" if piece.name == TEXT and "tool_calls" in turn else piece.name
        if "tool_calls" in turn:
            hint = "give each text and call a turn of its own, name another template in data.chat_template"
        message = f"the chat template leaves out turn {piece.turn}, the {turn['role']}'s {name} {piece.text[:60]!r}"
        return BadRow(message, field, hint)


def _mark_text(mark: int) -> str:
    return f"~^{mark}^~"


class _Marking:
    """This copies a conversation, with a numbered mark at the end of each piece and at the start of each text."""

    def __init__(self, messages: list[Message], tools: list[Any], only: int | None = None) -> None:
        self.pieces: list[Piece] = []
        self.marks: list[int] = []
        self._only = only
        self._counts: Counter[int] = Counter()
        self.tools = [self._tool(tool) for tool in tools]
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]

    def _marked(self, turn: int, name: str, text: str) -> str:
        """Put the marks inside the spaces around the text, and after any bare tags, which templates rewrite."""
        core = (_BARE_TAGS.sub("", text) if name == TEXT else text).strip()
        if not core:
            return text
        first, start = 2 * len(self.pieces), len(text.rstrip()) - len(core)
        self.pieces.append(Piece(turn, name, self._counts[turn], core))
        self._counts[turn] += 1
        marks = [first, first + 1] if name in (TEXT, REASONING) else [first + 1]
        self.marks += marks
        before, after = (_mark_text(n) if n in marks and self._only in (None, n) else "" for n in (first, first + 1))
        return text[:start] + before + core + after + text[start + len(core) :]

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        function = tool["function"]
        if not isinstance(function, dict):
            return tool
        key = "description" if function.get("description") else "name"
        marked = self._value(TOOLS, f"tool {function.get('name')}", function.get(key))
        return tool | {"function": function | {key: marked}}

    def _message(self, index: int, message: Message) -> Message:
        marked = message | {"content": self._marked(index, TEXT, message["content"])}
        if thought := message.get(REASONING_KEYS[0]):
            marked |= dict.fromkeys(REASONING_KEYS, self._marked(index, REASONING, thought))
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [call | {"function": self._call(index, call["function"])} for call in calls]
        return marked

    def _call(self, turn: int, function: dict[str, Any]) -> dict[str, Any]:
        name = self._marked(turn, "tool call", function["name"])
        arguments = self._value(turn, f"argument of {function['name']}", function["arguments"])
        return function | {"name": name, "arguments": arguments}

    def _value(self, turn: int, name: str, value: Any) -> Any:
        """Mark every string in a value. A number cannot hold a mark, so the mark on its key stands for it."""
        if isinstance(value, dict):
            return {self._value(turn, name, key): self._value(turn, name, each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._value(turn, name, each) for each in value]
        return self._marked(turn, name, value) if isinstance(value, str) else value
