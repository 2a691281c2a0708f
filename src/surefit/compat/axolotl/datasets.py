"""axolotl's lists of datasets, as sources, and the keys that all of them share."""

import json
import os
from pathlib import Path
from typing import Any

from surefit.compat.axolotl.ignored import AxolotlKeys, without
from surefit.compat.axolotl.keys import DATASET
from surefit.compat.axolotl.types import Entry, Settings
from surefit.compat.batch_size import PACKED
from surefit.compat.columns import ANY_OTHER, unread_beside
from surefit.compat.key_reader import Given
from surefit.compat.merged_settings import Claim
from surefit.config import Draft
from surefit.config.data import SOURCES_OWN
from surefit.core.diagnoses import Diagnosis
from surefit.data.formats.detect import OPTIONAL, REQUIRED
from surefit.data.readers.files import READERS
from surefit.data.readers.rows import kind_of

LOADERS = ("json", "csv", "parquet", "text")  # which `datasets` takes in place of a path
KINDS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet", ".txt": "text"}
OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "stop"}


def translate(given: Given, file: Draft, method: str, coming: Draft) -> list[str]:
    """Returns overrides that give the data that an override names the type of the data that it replaces."""
    ledger = given.ledger
    if method == "grpo":
        given.set_aside("under GRPO axolotl neither cuts nor leaves out a prompt", "sequence_len", "excess_length")
    else:
        given.pass_on("sequence_len")
        ledger.assume("data.max_length", 512, "axolotl")
    ledger.assume("data.bad_rows", "drop", "axolotl", "as axolotl leaves out rows that have nothing to learn")
    packed = given.on("sample_packing") or given.on("max_packed_sequence_len")
    if packed and method == "sft":
        ledger.claim(PACKED, packed)
    else:
        ledger.set_aside(packed, "a step of this objective counts rows")
    lists = {"data.train": given.first("pretraining_dataset", "datasets"), "data.eval": given["test_datasets"]}
    pieces = "split"  # of a document that is too long
    if (train := lists["data.train"]) and train.name == "pretraining_dataset":
        ledger.claim("data.stream", train.giving(True))
        joins = given["pretrain_multipack_attn"] if packed else given["pretraining_sample_concatenation"]
        if joins and joins.value != bool(packed):
            ledger.claim("data.blocks", joins.giving(True))
        pieces = "truncate" if not packed or ledger.value("data.blocks") else pieces
        for number, other in enumerate(train.value[1:], 1):
            at = (train.name, str(number))
            entry = Claim(other, ".".join(at), other, file.place(at), file.name)
            ledger.set_aside(entry, "axolotl reads only the first pretraining_dataset; see data.train", warns=True)
        lists["data.train"] = train.giving(train.value[:1])
        ledger.set_aside(given.on("val_set_size"), "axolotl holds out no part of a stream either", warns=True)
    elif given.on("val_set_size"):
        given.pass_on("val_set_size")
    sources = {role: _sources(given, file, method, role, listed) for role, listed in lists.items() if listed}
    _order(given, method, len(sources.get("data.train", ())))
    everything = [source for own in sources.values() for source in own]
    for source in everything:
        if source.get("format") == "text":
            source["overlong"] = pieces
        elif method in ("reward", "grpo"):
            source["overlong"] = "truncate"
        else:
            source["overlong"] = OVERLONG[given.value("excess_length_strategy", "drop")]
    named = [path for role in lists for path in _paths(coming.at(tuple(role.split("."))) or sources.get(role))]
    if any(map(_holds_plain_text, named)):
        ledger.assume("data.text_unit", "line", "axolotl")
    if any(coming.at(("data", key)) is not None for key in ("format", "fields", "prompt")):
        for source in everything:  # the override says which columns are read
            source["ignore"] = [ANY_OTHER]
    for key, value in _shared(everything).items():
        ledger.claim(f"data.{key}", next(filter(None, lists.values())).giving(value))
    for key in SOURCES_OWN:
        for source in everything if coming.at(("data", key)) is not None else ():
            source.pop(key, None)  # a source's own value would win over the override
    for role, listed in lists.items():
        if listed:
            ledger.claim(role, listed.giving(sources[role]))
    given.set_aside("no dataset is written in it, and the export has the prompt that was trained on", "chat_template")
    if unused := given["default_system_message"] if not any("system" in source for source in everything) else None:
        ledger.set_aside(
            unused, "axolotl's templates no longer have a system text for it to replace; see data.system", True
        )
    return [each for role, own in sources.items() for each in _typed_alike(given, role, own, coming)]


def _order(given: Given, method: str, count: int) -> None:
    """Whatever was done in merging, axolotl's trainer shuffles, unless it has a stream or a curriculum."""
    ledger, is_merged_in_order = given.ledger, given.value("shuffle_merged_datasets") is False
    if ledger.value("data.stream"):
        in_order = given["shuffle_merged_datasets"] if is_merged_in_order and not ledger.held(PACKED) else None
    else:
        in_order = given.on("curriculum_sampling") if method == "sft" else None
        if in_order and count > 1 and not is_merged_in_order:
            reason = "axolotl shuffles several datasets as it merges them, unless shuffle_merged_datasets is false"
            ledger.set_aside(in_order, reason, warns=True)
            in_order = None
    if in_order and count > 1 and (apart := given.on("shuffle_before_merging_datasets")):
        ledger.lacks(apart, "shuffling each dataset apart", "remove it, to keep the rows in order", "data.shuffle")
    if in_order:
        ledger.claim("data.shuffle", in_order.giving(False))
    elif merging := given["shuffle_merged_datasets"]:
        ledger.set_aside(merging, "axolotl's trainer shuffles all the same; see curriculum_sampling and data.shuffle")


def _paths(sources: Any) -> list[str]:
    """Return every path and file name in sources that are written in any of the ways that a config allows."""
    if isinstance(sources, dict):
        return _paths([sources.get("path"), sources.get("files")])
    if isinstance(sources, list):
        return [path for source in sources for path in _paths(source)]
    return [sources] if isinstance(sources, str) else []


def _holds_plain_text(path: str) -> bool:
    return kind_of(Path(path)) == ".txt" or (os.path.isdir(path) and any(Path(path).rglob("*.txt")))  # noqa: PTH112


def _typed_alike(given: Given, role: str, replaced: list[Settings], coming: Draft) -> list[str]:
    named = coming.at(tuple(role.split(".")))
    paths = [named] if isinstance(named, str) else named
    readings = [{key: source[key] for key in SOURCES_OWN if _is_particular(key, source)} for source in replaced]
    if not (isinstance(paths, list) and all(isinstance(path, str) for path in paths) and any(readings)):
        return []
    if any(reading != readings[0] for reading in readings):
        given.ledger.warn(
            f"{role} replaces datasets of several types, so it is read by what they have in common alone;"
            " data.format, data.prompt and data.chat_template say more"
        )
        return []
    return [f"{role}={json.dumps([{'path': path} | readings[0] for path in paths])}"]


def _sources(given: Given, file: Draft, method: str, role: str, listed: Claim) -> list[Settings]:
    sources, is_stream = [], listed.name == "pretraining_dataset"
    table = without(DATASET, ["shards" if is_stream else "skip"] if method in ("sft", "reward") else ["shards", "skip"])
    for number, values in enumerate(listed.value):
        at = (listed.name, str(number)) if isinstance(listed.written, list) else (listed.name,)
        own = AxolotlKeys(given.ledger, file, table, at, values if isinstance(values, dict) else {"path": values})
        entry = Entry(given, own, file, role)
        reading = entry.supervised("pretrain" if is_stream else "") if method == "sft" else entry.judged(method)
        reading["ignore"] = _unread(reading, method)
        reading["fields"] = {  # a named column has to be there, and axolotl does without an absent input or system
            field: column
            for field, column in reading.get("fields", {}).items()
            if field != column or field == "messages"
        }
        if not own["path"]:
            given.ledger.refuse(Diagnosis("bad-config", f"{'.'.join(at)} has no path", at=file.place(at)), role)
        split = None if role == "data.train" else "test" if method in ("sft", "reward") else "train"
        sources += [{key: value for key, value in (place | reading).items() if value} for place in _places(own, split)]
        own.close("this type of dataset does not read it")
    return sources


def _unread(reading: Settings, method: str) -> list[str]:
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
        return ["loss"] * (reading.get("turns", {}).get("train") != "loss") + unread_beside(format, read)
    if format == "alpaca":  # whose prompt leaves out the other fields, since it has no place for them
        rivals = [name for name in REQUIRED[format]["output"] if name not in (*read, fields.get("output", "output"))]
        return rivals + unread_beside(format, read, ["input", "tools", *["system"] * is_read["system"]])
    if prompt:  # its question may be in the column `input`
        return unread_beside(format, read, ["tools", *["system"] * is_read["system"]])
    return unread_beside(format, read)


def _places(own: Given, usual_split: str | None) -> list[Settings]:
    """`usual_split` is the one that axolotl takes of a dataset that has several, if none is named."""
    asked = own.first("split", "train_on_split")
    split, places = asked and asked.value, list[Settings]()
    for path in own.value("path", []):
        is_file = kind_of(Path(path)) in READERS and not os.path.isdir(path)  # noqa: PTH112 - for any name
        if is_file:
            places.append({"path": path, "split": split})
        elif (files := own.value("data_files")) and (path in LOADERS or os.path.exists(path)):  # noqa: PTH110
            inside = (
                name if Path(name).exists() or not Path(path, name).exists() else str(Path(path, name))
                for name in files
            )
            places += [{"path": name, "split": split} for name in inside]
        else:
            has_splits = not files and (not os.path.exists(path) or Path(path, "dataset_dict.json").is_file())  # noqa: PTH110
            hub = {"split": split or (usual_split if has_splits else None), "files": files}
            hub["revision"] = own.value("revision")
            places += [{"path": path, "subset": name} | hub for name in own.value("name", [None])]
    if kind := own["ds_type"]:
        _compare_kinds(own, kind, [place["path"] for place in places])
    return places


def _compare_kinds(own: Given, kind: Claim, paths: list[str]) -> None:
    """Here a file's name says how it is read, so a name that says otherwise would give other rows."""
    for path in paths:
        if KINDS.get(kind_of(Path(path)), kind.value) != kind.value and kind.value in KINDS.values():
            hint = f"give {path} the ending of a {kind.value} file"
            own.ledger.lacks(kind, "reading a file as another kind than its name says", hint, "data.train")
            return
    own.ledger.set_aside(kind, "a file's kind follows from its name")


def _shared(sources: list[Settings]) -> Settings:
    """Takes out of the sources what they have in common, so that it also holds for data that an override names.

    Columns that would be recognised anyway stay with their source, since other data may have other such names.
    """
    shared: dict[str, Any] = {}
    for key in SOURCES_OWN:
        if sources and _is_particular(key, sources[0]) and all(each.get(key) == sources[0][key] for each in sources):
            shared[key] = sources[0][key]
            for source in sources:
                del source[key]
    return shared


def _is_particular(key: str, source: Settings) -> bool:
    return bool(source.get(key)) and not (key == "fields" and _are_usual(source[key]))


def _are_usual(fields: dict[str, str]) -> bool:
    tables = [REQUIRED[name] | OPTIONAL[name] for name in REQUIRED]
    return all(any(column in table.get(field, ()) for table in tables) for field, column in fields.items())
