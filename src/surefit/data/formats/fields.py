"""Reads the fields of a row, so that every kind of file and every chat dialect gives the same values."""

from typing import Any

from surefit.config.data import placeholders, split_placeholders
from surefit.data.formats.chat_dialects import is_turn, openai_tool, openai_turns
from surefit.data.formats.conversations import renamed, role_of, tools_of
from surefit.data.formats.detect import ALIGNMENT, FORMATTED, RowSchema, look_up, normalize
from surefit.data.formats.values import as_json, as_text, is_empty, parsed, unpacked
from surefit.data.row_location import BadRow

ANSWERS = ("target", "output")
MAY_HOLD_TURNS = ("messages", "source", "target", "chosen", "rejected", "instruction", "output", "history")


class Fields:
    def __init__(self, row: dict[str, Any], schema: RowSchema) -> None:
        self.row = row
        self.schema = schema
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self._value(name, self.schema.columns[name]) if name in self.schema.columns else None
        return self._values[name]

    def text(self, name: str, required: bool = True) -> str:
        return self.as_text(self[name], name, required)

    def as_text(self, value: Any, name: str, required: bool = True) -> str:
        return as_text(value, self.schema.columns.get(name, name), required)

    def tools(self) -> list[dict[str, Any]]:
        given, request = self["tools"], unpacked(look_up(self.row, self.schema.columns.get("source", "")))
        if is_empty(given) and _is_request(request):
            given = request.get("tools")
        listed = tools_of(None if is_empty(given) else given)
        return listed if self.schema.is_format_1 else list(map(openai_tool, listed))

    def _value(self, name: str, column: str) -> Any:
        schema = self.schema
        value = self._format_question() if column == FORMATTED else look_up(self.row, column)
        if schema.is_format_1:
            if schema.turns and name in ("messages", "source", "target", "chosen", "rejected"):
                return renamed(parsed(value, name) if name == "messages" else value, schema.turns)
            return value
        if name == "input" and normalize(column) != "input" and (passages := _texts_in(value)) is not None:
            return "\n\n".join(passages)
        if name in ANSWERS and not is_empty(self["tools"]) and (calls := _calls_in(value)):
            return openai_turns([{"role": "assistant", "tool_calls": calls}], column, schema.ignored)
        if name in ANSWERS and normalize(column) in ("answers", "targets", "outputs"):
            value = _only_answer(value, name, column)
        if name in MAY_HOLD_TURNS and column != FORMATTED and (turns := self._turns(value, name, column)) is not None:
            return turns
        takes_json = name == "input" or (schema.format not in ALIGNMENT and name in (*ANSWERS, "source"))
        return as_json(value, column) if takes_json and _is_data(value, name) else value

    def _turns(self, value: Any, name: str, column: str) -> Any:
        """Return the turns in a value, which may be a string that encodes them, or None if it holds none."""
        inner = parsed(value, column) if name == "messages" else unpacked(value)
        inner = inner["messages"] if _is_request(inner) and name not in ANSWERS else inner
        given = [inner] if isinstance(inner, dict) and name != "messages" else inner
        if not isinstance(given, list):
            return None
        turns = renamed(given, self.schema.turns) if self.schema.turns else given
        if name != "messages" and not any(map(is_turn, turns)):
            return None
        turns = openai_turns(turns, column, self.schema.ignored)
        is_answer = bool(turns) and role_of(turns[0]) == "assistant"
        if name in ANSWERS and isinstance(value, str) and not is_answer and not isinstance(self["source"], list):
            return None  # the model is asked to write a conversation as JSON
        return turns[0] if isinstance(inner, dict) and len(turns) == 1 and is_answer else turns

    def _format_question(self) -> str:
        wording = self.schema.wording
        assert wording
        cells = {name: _cell(look_up(self.row, column), column) for name, column in wording.columns.items()}
        has_input = cells.get("input", "").strip()
        format = wording.format if has_input else wording.no_input_format or wording.format
        if not any(cells[name].strip() for name in placeholders(format)):
            raise BadRow("every column that data.prompt names is empty", wording.columns[placeholders(format)[0]])
        return "".join(text + (cells[name] if name else "") for text, name in split_placeholders(format))


def _is_request(value: Any) -> bool:
    """OpenAI's preference rows hold the prompt as a request to its API."""
    return isinstance(value, dict) and isinstance(value.get("messages"), list)


def _is_data(value: Any, name: str) -> bool:
    """Tell whether to write the value as JSON. A whole column in one cell, or a placeholder for media, is not."""
    if isinstance(value, dict):
        return value.keys() != {"type"} and not all(map(str.isdecimal, value))
    return isinstance(value, list) and bool(value) and name != "source"


def _calls_in(value: Any) -> list[Any]:
    listed = unpacked(value)
    calls = listed if isinstance(listed, list) else [listed]
    return calls if all(isinstance(call, dict) and call.keys() == {"name", "arguments"} for call in calls) else []


def _texts_in(value: Any) -> list[str] | None:
    """Return the value as a list of strings, parsing it if necessary, or None if it is not such a list."""
    listed = unpacked(value)
    return listed if isinstance(listed, list) and all(isinstance(each, str) for each in listed) else None


def _cell(value: Any, column: str) -> str:
    """Return a value as it appears in a prompt. A list of strings gets a line for each."""
    if (lines := _texts_in(value)) is not None:
        return "\n".join(lines)
    return as_json(value, column) if isinstance(value, list | dict) else as_text(value, column, required=False)


def _only_answer(value: Any, name: str, column: str) -> Any:
    """Return the one answer in a list. SQuAD lists the spans of several annotators, and any of them is right."""
    listed = unpacked(value)
    if isinstance(listed, dict) and "answer_start" in listed and isinstance(listed.get("text"), list):
        return next(iter(listed["text"]), None)
    if not isinstance(listed, list) or any(map(is_turn, listed)):
        return value
    if listed and isinstance(listed[0], dict) and "answer_start" in listed[0]:
        return listed[0].get("text")
    if any(each != listed[0] for each in listed):
        hint = f"to train on the first, add data.fields.{name}={column}.0"
        raise BadRow(f"{column} lists {len(listed)} different answers", column, hint)
    return next(iter(listed), None)
