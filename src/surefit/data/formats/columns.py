"""Every column of a row, and every key of a turn, is read, is plainly metadata, is waived, or stops the run."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any

from surefit.core.diagnoses import Diagnosis
from surefit.data.formats.detect import ALIGNMENT, Shape, look_up, other_use, plain
from surefit.data.formats.values import is_empty, unpacked
from surefit.data.places import BadRow, Place

# A name is metadata if it ends in one of these words,
REFERENCES = {"id", "ids", "idx", "index", "uid", "uuid", "guid", "hash", "url", "urls", "uri", "link", "permalink"}
# or is made of these alone, with one of the first.
RECORDS = {
    *("date", "datetime", "timestamp", "created", "updated", "update", "modified", "published", "added", "source"),
    *("origin", "dataset", "dump", "split", "license", "licence", "filename", "path", "version", "no", "nr"),
    *("meta", "metadata"),
}
FILLERS = {"at", "on", "of", "time", "utc", "data", "file", "name", "last", "row", "s", "sl", "publish", "creation"}
# An id of one of these is an answer, and a link to one is a part of the question.
OUTCOMES = {
    *("label", "labels", "class", "category", "intent", "topic", "sentiment"),
    *("target", "answer", "correct", "gold"),
}
MEDIA = {"image", "images", "img", "photo", "audio", "video"}
# What says how a row was made, or is to be served, and has no tokens.
BOOKKEEPING = re.compile(
    r"parallel_tool_calls|__index_level_\d+__|#|(chosen|rejected)[-_](score|rating|model)|(score|rating)_(chosen|rejected)"
)
ROW_NUMBERS = re.compile(r"unnamed(: | column )\d+|")
# Several words that end as a sentence does, very many words, or a sentence or many letters of a script with no spaces.
PROSE = re.compile(r"\s*(\S+\s+){2,}\S*[.!?]\s*$|\s*(\S+\s+){20}|.*[\u3002\uff01\uff1f]|([\0-\u0dff]*+.){40}", re.S)
ON_THE_WAY = {"solution", "rationale", "explanation", "reasoning", "steps", "thought", "thoughts"}  # to an answer


class UnreadKeys(Exception):
    """A turn has keys that nothing reads. No row is dropped for that, so it is not a `BadRow`."""

    def __init__(self, keys: list[str], field: str) -> None:
        self.keys = keys
        self.field = field

    def at(self, place: Place, ignored: Collection[str]) -> Diagnosis:
        hint = "if it holds the speaker, the text, the reasoning or whether to train, name it in data.turns"
        hint += f"\nto leave it out, add {typed('data.ignore', [*ignored, *self.keys])}"
        message = f"nothing reads the key {', '.join(self.keys)} of a turn"
        return Diagnosis("unused-column", message, at=f"{place}, field {self.field}", help=hint)


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@cache
def _names_metadata(name: str) -> bool:
    words = words_of(name)
    if BOOKKEEPING.fullmatch(plain(name)):
        return True
    if words and words[-1] in REFERENCES:
        return not (OUTCOMES | MEDIA).intersection(words)
    return bool(RECORDS.intersection(words)) and set(words) <= RECORDS | FILLERS


def is_metadata(name: str, value: Any) -> bool:
    """A `source` that holds a sentence is not."""
    if ROW_NUMBERS.fullmatch(plain(name)):
        return bool(re.fullmatch(r"\d*", str(value).strip()))
    return _names_metadata(name) and not (isinstance(value, str) and "meta" not in plain(name) and PROSE.match(value))


def unread_keys(values: dict[str, Any], read: Collection[str], ignored: Collection[str]) -> list[str]:
    if "*" in ignored:
        return []
    others = (key for key in values if key not in read and plain(key) not in ignored)
    return [key for key in others if not (is_empty(values[key]) or is_metadata(key, values[key]))]


def unaccounted(row: dict[str, Any], shape: Shape, transformed: Collection[str] = ()) -> list[str]:
    """Return the columns whose content training would lose. A transform has read those in `transformed`."""
    _refuse_twins(row, shape)
    others = {
        name: look_up(row, name) for name in shape.unused_within(row) if name.partition(".")[0] not in transformed
    }
    if shape.format == "prompts" or not (left := unread_keys(others, (), shape.ignored)):
        return []  # the rewards get every column of a prompt
    read = {text for column in shape.read for text in _texts(look_up(row, column))}
    return [name for name in left if not _is_copy(name, others[name], read, shape)]


def _refuse_twins(row: dict[str, Any], shape: Shape) -> None:
    """Names match in any letter case, so only one of `answer` and `Answer` would be read."""
    if len(set(map(plain, row))) < len(row) and not shape.is_format_1:
        names = [plain(name) for name in row.keys() - shape.unused(row) if not is_empty(row[name])]
        if twice := [name for name in names if names.count(name) > 1]:
            raise BadRow(f"two columns are called {twice[0]}, but for their letter case", twice[0], "rename one")


def _is_copy(name: str, value: Any, read: set[str], shape: Shape) -> bool:
    """Many datasets repeat the question beside the conversation, or keep the text that they made of the columns."""
    own = set(_texts(value))
    if shape.format == "tokens":
        return not (isinstance(value, list) and isinstance(value[0], int | float))
    if isinstance(value, str) and "text" in words_of(name) and len(read) > 1 and all(text in value for text in read):
        return True
    return bool(own) and own <= read and (shape.format == "chat" or any(len(text.split()) > 1 for text in own))


def _texts(value: Any) -> Iterator[str]:
    value = unpacked(value)
    if isinstance(value, dict):
        yield from (text for key, each in value.items() if key not in ("role", "from") for text in _texts(each))
    elif isinstance(value, list):
        yield from (text for each in value for text in _texts(each))
    elif not is_empty(value):
        yield str(value).strip()


def typed(key: str, value: Any) -> str:
    """Return an override as it is typed in a shell."""
    return shlex.quote(f"{key}={json.dumps(value, ensure_ascii=False)}")


def wording_for(asking: Iterable[str], labelled: Iterable[str]) -> str:
    """Return a `data.prompt` with the columns that ask, and then the others, each after its name."""
    lines = "\n".join(f"{name.rpartition('.')[2]}: {{{name}}}" for name in labelled)
    return "\n\n".join(filter(None, [*(f"{{{name}}}" for name in asking), lines]))


def refusal(columns: list[str], row: dict[str, Any], shape: Shape, place: Place) -> Diagnosis:
    it, ways = "it" if len(columns) == 1 else "them", list[str]()
    if shape.format == "text":
        text = shape.columns["text"]
        ways += [
            f"to write {columns[0]} from {text}, add {typed('data.fields', {'source': text, 'target': columns[0]})}"
        ]
        ways += [f"to train on {text} alone, as raw text, add data.format=text"]
    elif shape.format in ("pairs", "alpaca") and ON_THE_WAY.intersection(words_of(columns[0])):
        ways += [f"to train on {columns[0]} before the answer, add {typed('data.fields.reasoning', columns[0])}"]
    elif columns == [shape.unread.get("system")]:
        ways += ["to put it into the prompt, add data.prompt.system_format"]
    elif shape.has_own_layout:
        ways += [f"to put {it} into the prompt, add {{{columns[0]}}} to data.prompt.format"]
    elif shape.wording:
        ways += [f"to put {it} into the prompt, add {{{columns[0]}}} to data.prompt"]
    elif (asking := shape.columns.get("instruction") or shape.columns.get("source")) and isinstance(
        look_up(row, asking), str
    ):
        ways += [f"to put {it} into the prompt, add {typed('data.prompt', wording_for([asking], columns))}"]
    elif shape.format in ALIGNMENT and not asking:
        ways += [f"if {columns[0]} is the prompt, add {typed('data.fields', {'prompt': columns[0]})}"]
    ways += [f"to leave {it} out, add {typed('data.ignore', [*sorted(shape.ignored), *columns])}"]
    ways += filter(None, [other_use(list(row), [shape.format]) if shape.format != "text" else None])
    return Diagnosis(
        "unused-column",
        f"nothing reads the column{'s' * (len(columns) > 1)} {', '.join(columns)} of these {shape.format} rows",
        at=str(place),
        saw="\n".join(f"{column}: {str(look_up(row, column))[:80]!r}" for column in columns[:6]),
        help="\n".join(ways),
    )
