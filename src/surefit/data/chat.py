"""Renders a conversation with any chat template and finds the assistant's turns in the text.

No marker is searched for and no template is known by name. A turn is located by changing it, rendering
again, and seeing where the text first differs. That also shows what a template leaves out.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from importlib import resources
from os.path import commonprefix
from typing import Any

from surefit.data.conversations import REASONING_KEYS, Conversation, Message
from surefit.data.places import BadRow
from surefit.diagnoses import describe

MARK = "\ue000"  # private use: no template treats it specially

_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER = {"role": "assistant", "content": "probe-answer"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe-description",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []},
    },
}


def shipped(name: str) -> str:
    return (resources.files(__package__) / "templates" / f"{name}.jinja").read_text(encoding="utf-8").rstrip("\n")


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[tuple[int, int]]  # the supervised characters
    spelled_out: bool
    reasoning_left_out: bool


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Any, day: str | None = None) -> None:
        self.source = source
        self._day = day
        self._tokenizer = tokenizer
        self._endings: dict[str, ChatTemplate] = {}
        self._variables = dict(tokenizer.special_tokens_map)
        if day:
            self._variables["strftime_now"] = date.fromisoformat(day).strftime
        added = sorted((token for token in tokenizer.get_added_vocab() if token.strip()), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")

    @property
    def prints_date(self) -> bool:
        return "strftime_now" in self.source

    @property
    def identity(self) -> list[Any]:
        """Return all that decides the text of a conversation, as JSON can hold it."""
        return [self.source, self._day if self.prints_date else None]

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [messages], tools or None, chat_template=self.source, add_generation_prompt=prompt, **self._variables
            )
        except Exception as error:
            hint = "mend the row, name another template in data.chat_template"
            raise BadRow(f"the chat template rejects the conversation ({describe(error)})", help=hint) from error
        return texts[0]

    def with_inputs_placed(self, messages: list[Message]) -> list[Message]:
        """Copies. An instruction's input follows its text, unless this template has a place for it."""
        placed = [dict(message) for message in messages]
        for message in placed:
            if "input" in message and not self._shows_inputs:
                message["content"] += "\n\n" + message.pop("input")
        return placed

    def supervise(self, conversation: Conversation, roles: Collection[str] = (), endings: str = "turn") -> Rendered:
        """The answers, and the turns of any further `roles`. The last span is the last answer's.

        The token that closes a turn is supervised with its `turn`, for the `last` answer alone, or for `all` turns.
        """
        template, conversation = self.fitted_to(conversation)
        text, spans = template._locate(conversation, roles, endings)
        thoughts = (message.get("reasoning_content", "").strip() for message in conversation.messages)
        return Rendered(text, spans, template is not self, any(thought not in text for thought in thoughts))

    def fitted_to(self, conversation: Conversation) -> tuple["ChatTemplate", Conversation]:
        """This template or, where it has no place for the conversation's tools or reasoning, one that does."""
        messages = conversation.messages
        calls = any("tool_calls" in message or message["role"] == "tool" for message in messages)
        if calls and self._arguments_as == "text":
            conversation = replace(conversation, messages=[_arguments_as_text(message) for message in messages])
        needs_spelling = (
            (calls and self._arguments_as is None)
            or (conversation.tools and not self._shows_tools)
            or (any("reasoning_content" in message for message in messages) and not self._shows_reasoning)
        )
        return self.spelled_out if needs_spelling else self, conversation

    @cached_property
    def spelled_out(self) -> "ChatTemplate":
        switches = {
            "spell_tools": not self._shows_tools,
            "spell_calls": self._arguments_as is None,
            "spell_reasoning": not self._shows_reasoning,
            "has_system": self._shows(["probe-system"], [{"role": "system", "content": "probe-system"}, _QUESTION]),
        }
        settings = "".join(f"{{%- set {name} = {json.dumps(on)} -%}}\n" for name, on in switches.items())
        return ChatTemplate(settings + shipped("spelled_out") + self.source, self._tokenizer, self._day)

    def ending_before(self, token: str) -> "ChatTemplate":
        """This template, less that token where it ends the text."""
        if token not in self._endings:
            last = f"{{{{ whole_text.removesuffix({json.dumps(token)}) }}}}"
            source = "{% set whole_text %}" + self.source.removesuffix("\n") + "{% endset %}" + last
            is_needed = self._tails[0].endswith(token)
            self._endings[token] = ChatTemplate(source, self._tokenizer, self._day) if is_needed else self
        return self._endings[token]

    @cached_property
    def end_tokens(self) -> list[str]:
        """The added tokens with which the template closes an answer: the last one, then one that is replied to."""
        return list(dict.fromkeys(found[0] for tail in self._tails if (found := self._added_token.search(tail))))

    def own_tokens(self) -> list[str]:
        return sorted(set(self._added_token.findall(self.render([_QUESTION, _ANSWER]))))

    @cached_property
    def _tails(self) -> list[str]:
        """What follows an answer: at the end of the text, and before the next question."""
        texts = [self.render([_QUESTION, _ANSWER]), self.render([_QUESTION, _ANSWER, _QUESTION])]
        return [text.partition("probe-answer")[2].partition("probe-question")[0] for text in texts]

    def _shows(self, words: list[str], messages: list[Any], tools: list[Any] | None = None) -> bool:
        try:
            text = self.render(messages, tools)
        except BadRow:
            return False  # to refuse a probe is one way for a template to say that it has no such feature
        return all(word in text for word in words)

    @cached_property
    def _shows_inputs(self) -> bool:
        return self._shows(["probe-input"], [_QUESTION | {"input": "probe-input"}, _ANSWER])

    @cached_property
    def _shows_tools(self) -> bool:
        return self._shows(["probe-description"], [_QUESTION, _ANSWER], [_TOOL])

    @cached_property
    def _shows_reasoning(self) -> bool:
        return self._shows(["probe-thought"], [_QUESTION, _ANSWER | dict.fromkeys(REASONING_KEYS, "probe-thought")])

    @cached_property
    def _arguments_as(self) -> str | None:
        """Whether the template takes a call's arguments as an object or as text; None if it cannot show calls."""
        call = {
            "id": "call00000",
            "type": "function",
            "function": {"name": "probe_tool", "arguments": {"x": "probe-x"}},
        }
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "probe-result", "name": "probe_tool", "tool_call_id": "call00000"}
        for form, asked in (("object", turn), ("text", _arguments_as_text(turn))):
            if self._shows(["probe-x", "probe-result"], [_QUESTION, asked, result, _ANSWER], [_TOOL]):
                return form
        return None

    def _locate(
        self, conversation: Conversation, roles: Collection[str], endings: str
    ) -> tuple[str, list[tuple[int, int]]]:
        messages, tools = conversation.messages, conversation.tools
        text = self.render(messages, tools)
        ends = [self._end_of(index, messages, tools, text) for index in range(len(messages))]
        for index, message in enumerate(messages):
            if ends[index] is None:
                hint = "remove the turn, name another template in data.chat_template"
                raise BadRow(f"the chat template leaves out turn {index} ({message['role']})", conversation.field, hint)
        spans, answers = [], conversation.answers
        others = [index for index in range(len(messages)) if index not in answers]
        further = [at for at in others if messages[at]["role"] in roles and at not in conversation.unsupervised]
        for index in [*(others if endings == "all" else further), *answers]:
            body_end = ends[index] or 0
            following = min((end for end in ends[index + 1 :] if end and end > body_end), default=len(text))
            start, end = (
                self._start(index, conversation, text, ends),
                self._closed(index, conversation, text, body_end, following),
            )
            if index == len(messages) - 1 and not self._added_token.search(text, body_end, end):
                # The template closes an answer with no token of its own, and a model has to learn to stop.
                text = text[:end] + self._tokenizer.eos_token
                end = len(text)
            if not 0 <= start <= body_end <= end:
                raise BadRow(f"turn {index} cannot be placed in the chat template's text", conversation.field)
            unclosed = max((found.start() for found in self._added_token.finditer(text, body_end, end)), default=end)
            if index not in answers and index not in further:
                start = unclosed
            spans.append((start, unclosed if endings == "last" and index != answers[-1] else end))
        return text, spans

    def _end_of(
        self, index: int, messages: list[Message], tools: list[Any], text: str, prompt: bool = False
    ) -> int | None:
        """Where the turn's last words end in the text: its content, or the name of its last tool call."""
        message = messages[index]
        if calls := message.get("tool_calls"):
            function = calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + MARK}
            marked = message | {"tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
        else:
            marked = message | {"content": message["content"] + MARK}
        changed = self.render([*messages[:index], marked, *messages[index + 1 :]], tools, prompt)
        return None if changed == text else _shared(text, changed)

    def _start(self, index: int, conversation: Conversation, text: str, ends: list[int | None]) -> int:
        """Where the model takes over: after as much of its generation prompt as the text holds."""
        messages, tools = conversation.messages, conversation.tools
        if index == 0 or messages[index - 1]["role"] == "system" or messages[index]["role"] != "assistant":
            # Nothing was asked, and many templates cannot render a prompt for that.
            marked = messages[index] | {"content": MARK + messages[index]["content"]}
            return _shared(text, self.render([*messages[:index], marked, *messages[index + 1 :]], tools))
        prompt = self.render(messages[:index], tools, prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        # The template writes earlier turns differently once later ones follow, so align the two at the turn before.
        in_text, in_prompt = ends[index - 1], self._end_of(index - 1, messages[:index], tools, prompt, prompt=True)
        if in_text is None or in_prompt is None:
            return -1
        return in_text + _shared(text[in_text:], prompt[in_prompt:])

    def _closed(self, index: int, conversation: Conversation, text: str, body_end: int, following: int) -> int:
        """Where the turn ends, its end-of-turn token included."""
        closers = self.end_tokens or [self._tails[0].rstrip()]
        if "tool_calls" in conversation.messages[index]:
            messages, tools = conversation.messages[: index + 1], conversation.tools
            alone = self.render(messages, tools).rstrip()
            rest = alone[self._end_of(index, messages, tools, alone) :]
            shown = _shared(text[body_end:], rest)
            last = [found for found in self._added_token.findall(rest)[-1:] if rest.endswith(found)]
            closers = [*filter(None, closers), *last] if self.end_tokens else [rest[:shown]]
            if shown == len(rest) and not any(closer in rest for closer in self.end_tokens):
                body_end += shown - (len(last[0]) if last else 0)
        places = [(at, at + len(c)) for c in closers if (at := text.find(c, body_end, following)) >= 0]
        return min(places)[1] if places else body_end


def _shared(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 - these are texts, not paths


def _arguments_as_text(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message
