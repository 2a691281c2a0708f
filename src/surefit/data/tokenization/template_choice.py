"""Decides from a source's first rows whether they get the model's chat template, the Alpaca prompt, or no template."""

from contextlib import suppress
from typing import Any

from surefit.config import DataConfig
from surefit.data.formats.chat_dialects import transcript_turns
from surefit.data.formats.columns import UnreadKeys
from surefit.data.formats.detect import ALIGNMENT, UNTEMPLATED, RowSchema
from surefit.data.formats.fields import Fields
from surefit.data.formats.records import shared_prompt
from surefit.data.row_location import BadRow
from surefit.data.tokenization.vocabulary import Vocabulary


def style_of(schema: RowSchema, rows: list[dict[str, Any]]) -> str:
    """Return `chat`, `alpaca` or `pairs`; or the format, for rows that get no template."""
    if schema.format in (*UNTEMPLATED, "chat"):
        return schema.format
    may_be_turns = ["source", "instruction", "chosen", "target", "output"]
    if any(isinstance(value, list) for name in may_be_turns for value in _values(schema, rows, name)):
        return "chat"
    return "alpaca" if schema.is_alpaca else "pairs"


def default_template(
    schema: RowSchema, style: str, rows: list[dict[str, Any]], data: DataConfig, vocabulary: Vocabulary
) -> str | None:
    """Return `model` or `none` if the model has a chat template and the config does not choose one; else None."""
    is_told = data.chat_template or data.prompt_format or data.prefix or data.is_format_1
    if is_told or style not in ("alpaca", "pairs") or not vocabulary.tokenizer.chat_template:
        return None
    if not has_questions(schema, rows):
        return "none"
    # The export of an earlier run has that run's plain layout as its template, and must get the same tokens again.
    plain = vocabulary.template(style, data.with_values(system=None, template_options={}))
    if plain.source == vocabulary.tokenizer.chat_template and not data.system:
        return "none"
    asking = vocabulary.template("chat", data).render([{"role": "user", "content": "probe-question"}], prompt=True)
    handover = asking.partition("probe-question")[2].strip()
    prompts = [str(value).rstrip() for name in ("source", "instruction") for value in _values(schema, rows, name)]
    is_written_already = handover and prompts and all(prompt.endswith(handover) for prompt in prompts)
    return "none" if is_written_already else "model"


def has_questions(schema: RowSchema, rows: list[dict[str, Any]]) -> bool:
    """Texts that are compared or scored as a whole have no question, unless they are transcripts."""
    if schema.format not in ALIGNMENT or schema.format == "prompts":
        return schema.format not in UNTEMPLATED
    if schema.format == "scored" or "source" in schema.columns:
        return "target" in schema.columns or schema.format == "preference"
    pairs = zip(*(map(str, _values(schema, rows, name)) for name in ("chosen", "rejected")), strict=False)
    return any(transcript_turns(shared_prompt(*pair)) for pair in pairs)


def _values(schema: RowSchema, rows: list[dict[str, Any]], name: str) -> list[Any]:
    """A row that cannot be read is skipped here, and is reported when it is tokenized."""
    values = []
    for row in rows:
        with suppress(BadRow, UnreadKeys):
            values.append(Fields(row, schema)[name])
    return [value for value in values if value is not None]
