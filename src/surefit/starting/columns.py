"""What a source's columns are for. Where their names leave a doubt, the user hears of it."""

import json
import shlex
from dataclasses import dataclass, field
from typing import Any

from surefit.data import formats
from surefit.data.records import VERDICTS
from surefit.data.rows import columns_of
from surefit.data.tables import is_unnamed
from surefit.diagnoses import Diagnosis

# Beside `text`, these are what the model should write.
OUTCOMES = {*formats.ANSWERS, "summary", "label", "reply"}

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Reading:
    shape: formats.Shape | None
    fields: dict[str, str] = field(default_factory=dict)  # that were guessed
    doubt: str = ""


def reading_of(rows: Rows, tried: list[str], fields: dict[str, str], at: str) -> Reading:
    columns = [column for column in columns_of(rows) if not is_unnamed(column)]
    shape = formats.match(columns, tried, fields)
    if fields or "pairs" not in tried or len(columns) < 2 or (shape and shape.format not in ("text", "scored")):
        return Reading(shape)
    if shape and shape.format == "scored" and _has_scores(rows, shape) and not shape.unused(columns):
        doubt = f"{shape.columns['score']} is taken as a score, so this trains a reward model, which writes no answers"
        return Reading(shape, doubt=f"{doubt}; for one that does, add {_keys(columns, rows)}")
    is_text = formats.match(columns, [name for name in tried if name == "text"], {})
    if is_text and not (len(columns) == 2 and OUTCOMES & set(map(str.lower, columns))):
        doubt = "only the column text is trained on, as raw text; for questions and answers, name their columns, as in"
        return Reading(is_text, doubt=f"{doubt} {_keys(columns, rows)}")
    if len(columns) == 2:
        pair = _pair(columns, rows)
        doubt = f"the header's {pair['source']} is taken as the question and {pair['target']} as the answer"
        return Reading(formats.match(columns, tried, pair), pair, f"{doubt}, and is not trained on; see data.fields")
    hint = f"name them after the file, as in {_keys(columns, rows)}"
    if shape:
        hint += "\nor, for a model that scores, add objective.type=reward"
    message = "the columns do not say which is the question and which the answer"
    raise Diagnosis("unknown-format", message, at=at, saw=f"columns: {', '.join(columns)[:300]}", help=hint)


def _has_scores(rows: Rows, shape: formats.Shape) -> bool:
    """In most rows, so that a stray cell is named as a bad row."""
    cells = [str(formats.look_up(row, shape.columns["score"])).strip().lower() for row in rows]
    return 2 * sum(cell in VERDICTS or not any(map(str.isalpha, cell)) for cell in cells) > len(cells)


def _pair(columns: list[str], rows: Rows) -> dict[str, str]:
    """The two with most text. The first asks, unless their names say otherwise."""
    longest = sorted(columns, key=lambda column: -sum(len(str(row.get(column) or "")) for row in rows))[:2]
    first, second = sorted(longest, key=columns.index)
    if first.lower() in OUTCOMES or second.lower() in formats.PROMPTS:
        first, second = second, first
    return {"source": first, "target": second}


def _keys(columns: list[str], rows: Rows) -> str:
    """As they are typed in a shell."""
    return shlex.quote(f"data.fields={json.dumps(_pair(columns, rows), ensure_ascii=False)}")
