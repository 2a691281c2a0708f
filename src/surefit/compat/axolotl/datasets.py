"""Translates axolotl's lists of datasets into sources, and the keys that all of them share."""

import json
import os
from pathlib import Path
from typing import Any

from surefit.compat.axolotl.ignored import AxolotlKeyReader, without
from surefit.compat.axolotl.keys import DATASET
from surefit.compat.axolotl.types import DatasetEntry, SourceKeys
from surefit.compat.batch_size import PACKED
from surefit.compat.columns import ANY_OTHER, ignored_columns
from surefit.compat.key_reader import KeyReader
from surefit.compat.merger import Setting
from surefit.config import Draft
from surefit.config.data import PER_SOURCE_KEYS
from surefit.data.formats.detect import OPTIONAL, REQUIRED
from surefit.data.readers.files import READERS
from surefit.data.readers.rows import kind_of

LOADERS = ("json", "csv", "parquet", "text")  # The `datasets` library takes these in place of a path.
KINDS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "stop"}


def translate(reader: KeyReader, file: Draft, method: str, overridden: Draft) -> list[str]:
    """Return further overrides, so that data which an override names is read like the data that it replaces."""
    merger = reader.merger
    if method == "grpo":
        reader.ignore("under GRPO axolotl neither truncates nor drops a prompt", "sequence_len", "excess_length")
    else:
        reader.forward("sequence_len")
        merger.set_default("data.max_length", 512, "axolotl")
    merger.set_default("data.bad_rows", "drop", "axolotl", "as axolotl leaves out rows that have nothing to learn")
    packed = reader.enabled("sample_packing") or reader.enabled("max_packed_sequence_len")
    if packed and method == "sft":
        merger.add(PACKED, packed)
    else:
        merger.ignore(packed, "this objective's batch counts rows, not tokens")
    lists = {"data.train": reader.first("pretraining_dataset", "datasets"), "data.eval": reader["test_datasets"]}
    pieces = "split"  # This is what happens to a document that is too long.
    if (train := lists["data.train"]) and train.name == "pretraining_dataset":
        merger.add("data.stream", train.with_value(True))
        joins = reader["pretrain_multipack_attn"] if packed else reader["pretraining_sample_concatenation"]
        if joins and joins.value != bool(packed):
            merger.add("data.blocks", joins.with_value(True))
        pieces = "truncate" if not packed or merger.value("data.blocks") else pieces
        for number, other in enumerate(train.value[1:], 1):
            at = (train.name, str(number))
            entry = Setting(other, ".".join(at), other, file.place(at), file.name)
            merger.ignore(entry, "axolotl reads only the first pretraining_dataset; see data.train", warns=True)
        lists["data.train"] = train.with_value(train.value[:1])
        merger.ignore(reader.enabled("val_set_size"), "axolotl holds out no part of a stream either", warns=True)
    elif reader.enabled("val_set_size"):
        reader.forward("val_set_size")
    sources = {role: _sources(reader, file, method, role, listed) for role, listed in lists.items() if listed}
    _order(reader, method, len(sources.get("data.train", ())))
    everything = [source for own in sources.values() for source in own]
    for source in everything:
        if source.get("format") == "text":
            source["overlong"] = pieces
        elif method in ("reward", "grpo"):
            source["overlong"] = "truncate"
        else:
            source["overlong"] = OVERLONG[reader.value("excess_length_strategy", "drop")]
    named = [path for role in lists for path in _paths(overridden.at(tuple(role.split("."))) or sources.get(role))]
    if any(map(_holds_plain_text, named)):
        merger.set_default("data.text_unit", "line", "axolotl")
    if any(overridden.at(("data", key)) is not None for key in ("format", "fields", "prompt")):
        for source in everything:  # The override says which columns are read.
            source["ignore"] = [ANY_OTHER]
    for key, value in _shared(everything).items():
        merger.add(f"data.{key}", next(filter(None, lists.values())).with_value(value))
    for key in PER_SOURCE_KEYS:
        for source in everything if overridden.at(("data", key)) is not None else ():
            source.pop(key, None)  # A source's own value would win over the override.
    for role, listed in lists.items():
        if listed:
            merger.add(role, listed.with_value(sources[role]))
    reader.ignore("no dataset uses it, and the export keeps the prompt that was trained on", "chat_template")
    if not any("system" in source for source in everything):
        reason = "axolotl's templates no longer have a system message for it to replace; see data.system"
        merger.ignore(reader["default_system_message"], reason, warns=True)
    return [each for role, own in sources.items() for each in _retyped_override(reader, role, own, overridden)]


def _order(reader: KeyReader, method: str, count: int) -> None:
    """axolotl's trainer shuffles however the datasets were merged, unless it has a stream or a curriculum."""
    merger, is_merged_in_order = reader.merger, reader.value("shuffle_merged_datasets") is False
    if merger.value("data.stream"):
        in_order = reader["shuffle_merged_datasets"] if is_merged_in_order and not merger.get(PACKED) else None
    else:
        in_order = reader.enabled("curriculum_sampling") if method == "sft" else None
        if in_order and count > 1 and not is_merged_in_order:
            reason = "axolotl shuffles several datasets as it merges them, unless shuffle_merged_datasets is false"
            merger.ignore(in_order, reason, warns=True)
            in_order = None
    if in_order and count > 1 and (apart := reader.enabled("shuffle_before_merging_datasets")):
        merger.unsupported(
            apart, "shuffling each dataset separately", "remove it to keep the rows in order", "data.shuffle"
        )
    if in_order:
        merger.add("data.shuffle", in_order.with_value(False))
    else:
        reason = "axolotl's trainer shuffles anyway; see curriculum_sampling and data.shuffle"
        merger.ignore(reader["shuffle_merged_datasets"], reason)


def _paths(sources: Any) -> list[str]:
    """Return every path and file name in the sources, in whichever form they are written."""
    if isinstance(sources, dict):
        return _paths([sources.get("path"), sources.get("files")])
    if isinstance(sources, list):
        return [path for source in sources for path in _paths(source)]
    return [sources] if isinstance(sources, str) else []


def _holds_plain_text(path: str) -> bool:
    return kind_of(Path(path)) == ".txt" or (os.path.isdir(path) and any(Path(path).rglob("*.txt")))  # noqa: PTH112


def _retyped_override(reader: KeyReader, role: str, replaced: list[SourceKeys], overridden: Draft) -> list[str]:
    named = overridden.at(tuple(role.split(".")))
    paths = [named] if isinstance(named, str) else named
    readings = [{key: source[key] for key in PER_SOURCE_KEYS if _is_explicit(key, source)} for source in replaced]
    if not (isinstance(paths, list) and all(isinstance(path, str) for path in paths) and any(readings)):
        return []
    if any(reading != readings[0] for reading in readings):
        reader.merger.warn(
            f"{role} replaces datasets of several types, so it is read with only the settings that they share;"
            " set data.format, data.prompt or data.chat_template if it needs more"
        )
        return []
    return [f"{role}={json.dumps([{'path': path} | readings[0] for path in paths])}"]


def _sources(reader: KeyReader, file: Draft, method: str, role: str, listed: Setting) -> list[SourceKeys]:
    sources, is_stream = [], listed.name == "pretraining_dataset"
    rules = without(DATASET, ["shards" if is_stream else "skip"] if method in ("sft", "reward") else ["shards", "skip"])
    for number, values in enumerate(listed.value):
        at = (listed.name, str(number)) if isinstance(listed.written, list) else (listed.name,)
        own = AxolotlKeyReader(reader.merger, file, rules, at, values if isinstance(values, dict) else {"path": values})
        entry = DatasetEntry(reader, own, file, role)
        reading = entry.for_sft("pretrain" if is_stream else "") if method == "sft" else entry.for_alignment(method)
        reading["ignore"] = _unread(reading, method)
        # A column that `fields` names must exist, whereas axolotl accepts a missing input or system column.
        fields = reading.get("fields", {})
        reading["fields"] = {name: column for name, column in fields.items() if name != column or name == "messages"}
        if not own["path"]:
            reader.merger.bad_config(f"{'.'.join(at)} has no path", file.place(at), role)
        split = None if role == "data.train" else "test" if method in ("sft", "reward") else "train"
        sources += [
            {key: value for key, value in (place | reading).items() if value} for place in _locations(own, split)
        ]
        own.ignore_rest("this type of dataset does not read it")
    return sources


def _unread(reading: SourceKeys, method: str) -> list[str]:
    """Return a source's `ignore`: axolotl reads only the columns that its dataset type names."""
    format = reading.get("format") or {"kto": "scored", "grpo": "prompts"}.get(method, "preference")
    fields, prompt = reading.get("fields", {}), reading.get("prompt", {})
    is_read = {
        "system": format == "chat" or "system_format" in prompt or method in ("orpo", "reward"),
        "tools": format == "chat",
        "input": "no_input_format" in prompt,
    }
    read = {*fields.values(), *(fields.get(field, field) for field in is_read if is_read[field])}
    if format == "tokens":
        return ["completion_mask", "assistant_masks", ANY_OTHER]
    if format == "chat":
        return ["loss"] * (reading.get("turns", {}).get("train") != "loss") + ignored_columns(format, read)
    if format == "alpaca":  # Its prompt has no place for the other fields, and so leaves them out.
        rivals = [name for name in REQUIRED[format]["output"] if name not in (*read, fields.get("output", "output"))]
        return rivals + ignored_columns(format, read, ["input", "tools", *["system"] * is_read["system"]])
    if prompt:  # The question may be in the column `input`.
        return ignored_columns(format, read, ["tools", *["system"] * is_read["system"]])
    return ignored_columns(format, read)


def _locations(own: KeyReader, usual_split: str | None) -> list[SourceKeys]:
    """Say where the rows are. axolotl takes `usual_split` from a dataset that has several, if none is named."""
    asked = own.first("split", "train_on_split")
    split, places = asked and asked.value, list[SourceKeys]()
    for path in own.value("path", []):
        if kind_of(Path(path)) in READERS and not os.path.isdir(path):  # noqa: PTH112 - pathlib fails on odd names
            places.append({"path": path, "split": split})
        elif (files := own.value("data_files")) and (path in LOADERS or os.path.exists(path)):  # noqa: PTH110
            for name in files:
                is_inside = not Path(name).exists() and Path(path, name).exists()
                places.append({"path": str(Path(path, name)) if is_inside else name, "split": split})
        else:
            has_splits = not files and (not os.path.exists(path) or Path(path, "dataset_dict.json").is_file())  # noqa: PTH110
            hub = {"split": split or (usual_split if has_splits else None), "files": files}
            hub["revision"] = own.value("revision")
            places += [{"path": path, "subset": name} | hub for name in own.value("name", [None])]
    if kind := own["ds_type"]:
        _compare_kinds(own, kind, [place["path"] for place in places])
    return places


def _compare_kinds(own: KeyReader, kind: Setting, paths: list[str]) -> None:
    """surefit reads a file by its extension, so one that contradicts `ds_type` would give different rows."""
    for path in paths:
        if KINDS.get(kind_of(Path(path)), kind.value) != kind.value and kind.value in KINDS.values():
            hint = f"give {path} the extension of a {kind.value} file"
            own.merger.unsupported(kind, "reading a file as another kind than its name says", hint, "data.train")
            return
    own.merger.ignore(kind, "a file's kind follows from its extension")


def _shared(sources: list[SourceKeys]) -> SourceKeys:
    """Move the keys that all sources share out of them, so that they also apply to data that an override names.

    Columns that would be detected anyway stay with their source, since other data may use other usual names.
    """
    shared: dict[str, Any] = {}
    for key in PER_SOURCE_KEYS:
        if sources and _is_explicit(key, sources[0]) and all(each.get(key) == sources[0][key] for each in sources):
            shared[key] = sources[0][key]
            for source in sources:
                del source[key]
    return shared


def _is_explicit(key: str, source: SourceKeys) -> bool:
    return bool(source.get(key)) and not (key == "fields" and _are_usual(source[key]))


def _are_usual(fields: dict[str, str]) -> bool:
    tables = [REQUIRED[name] | OPTIONAL[name] for name in REQUIRED]
    return all(any(column in rules.get(field, ()) for rules in tables) for field, column in fields.items())
