"""Applies a transform that is a Python callable, here in the calling process, since it cannot be sent to the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

from surefit.commands.in_memory_datasets import saved_rows
from surefit.config import Config, Draft, Source
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note


def with_transform_applied(draft: Draft, function: Callable[..., Any], emit: Emit) -> Draft:
    """Replace each source by a file of its transformed rows, which the run keeps as it does a `Dataset`."""
    config = draft.validate()
    if config.data.stream or any(source.transform for source in config.data.sources):
        hint = "put the function in a file, and name it as FILE.py:NAME"
        raise Diagnosis(
            "bad-config", "a callable cannot transform a stream, or a source with its own transform", help=hint
        )
    draft = draft.overridden([])
    for role in ("train", "eval"):
        if sources := getattr(config.data, role):
            saved = [_transformed(config, each, role == "eval", function, emit) for each in sources]
            draft.put(("data", role), saved, draft.place(("data", role)))
    for key in ("separator", "header_row", "text_unit"):
        draft.values["data"].pop(key, None)
    return draft


def _transformed(config: Config, source: Source, held_out: bool, function: Callable[..., Any], emit: Emit) -> Any:
    from surefit.data.formats import detect
    from surefit.data.formats.transforms import Transform
    from surefit.data.readers.sources import open_source
    from surefit.data.row_location import BadRow
    from surefit.data.tokenization.dataset import read_options_for
    from surefit.data.tokenization.vocabulary import load_tokenizer

    data, model = config.data.for_source(source), config.model
    formats = config.objective.formats if data.format == "auto" else [data.format]
    rows = open_source(source, read_options_for(source, data, formats), held_out, stream=False)
    tokenizer = load_tokenizer(model.tokenizer or model.name, model.revision, model.trust_remote_code)
    transform, columns, dropped = Transform(function, tokenizer), dict[str, None](), list[str]()

    def usable() -> Iterator[dict[str, Any]]:
        for values, place in transform(rows):
            if not isinstance(values, BadRow):
                columns.update(dict.fromkeys(values))
                yield values
            elif data.bad_rows == "drop":
                dropped.append(f"{place}: {values.message}")
            else:
                raise values.at(place)

    path = saved_rows(usable())
    if dropped:
        emit(Note(f"{len(dropped):,} rows are dropped as unusable; the first is {dropped[0]}", warning=True))
    schema = detect.match(columns, formats, data)
    used_up = [name for name in schema.unused(columns) if name in transform.read] if schema else []
    kept = source.model_dump(
        exclude_none=True, exclude={"subset", "split", "files", "revision", "separator", "header_row"}
    )
    return kept | {"path": path} | ({"ignore": [*data.ignore, *used_up]} if used_up else {})
