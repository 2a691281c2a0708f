"""axolotl's lists of datasets, as sources, and the keys that all of them share."""

import json
from pathlib import Path
from typing import Any

from surefit.compat.axolotl.keys import DATASET
from surefit.compat.axolotl.types import Entry, Settings
from surefit.compat.batches import PACKED
from surefit.compat.ledger import Claim
from surefit.compat.reading import Given
from surefit.config import Draft
from surefit.config.data import SOURCES_OWN
from surefit.data.formats import OPTIONAL, REQUIRED
from surefit.diagnoses import Diagnosis

LOADERS = ("json", "csv", "parquet", "text")  # which `datasets` takes in place of a path
OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "stop"}


def translate(given: Given, file: Draft, method: str, coming: Draft) -> list[str]:
    """Returns overrides that give the data that an override names the type of the data that it replaces."""
    ledger = given.ledger
    given.pass_on("sequence_len")
    ledger.assume("data.max_length", 512, "axolotl")
    ledger.assume("data.bad_rows", "drop", "axolotl", "as axolotl leaves out rows that have nothing to learn")
    packed = given.on("sample_packing") or given.on("max_packed_sequence_len")
    if packed and method == "sft":
        ledger.claim(PACKED, packed)
    else:
        ledger.set_aside(packed, "a step of this objective counts rows")
    if given.on("val_set_size"):
        given.pass_on("val_set_size")
    lists = {"data.train": given.first("pretraining_dataset", "datasets"), "data.eval": given["test_datasets"]}
    pieces = "split"  # of a document that is too long
    if (train := lists["data.train"]) and train.name == "pretraining_dataset":
        ledger.claim("data.stream", train.giving(True))
        joins = given["pretrain_multipack_attn"] if packed else given["pretraining_sample_concatenation"]
        if joins and joins.value != bool(packed):
            ledger.claim("data.blocks", joins.giving(True))
        pieces = "truncate" if not packed or ledger.value("data.blocks") else pieces
    sources = {role: _sources(given, file, method, role, listed) for role, listed in lists.items() if listed}
    everything = [source for own in sources.values() for source in own]
    for source in everything:
        is_text = source.get("format") == "text"
        usual = "truncate" if method in ("reward", "grpo") else "drop"
        source["overlong"] = pieces if is_text else OVERLONG[given.value("excess_length_strategy", usual)]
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
    sources = []
    for number, values in enumerate(listed.value):
        at = (listed.name, str(number)) if isinstance(listed.written, list) else (listed.name,)
        own = Given(given.ledger, file, DATASET, at, values if isinstance(values, dict) else {"path": values})
        entry = Entry(given, own, file, role)
        default_type = "pretrain" if listed.name == "pretraining_dataset" else ""
        reading = entry.supervised(default_type) if method == "sft" else entry.judged(method)
        reading["fields"] = {field: column for field, column in reading.get("fields", {}).items() if field != column}
        if not own["path"]:
            given.ledger.refuse(Diagnosis("bad-config", f"{'.'.join(at)} has no path", at=file.place(at)), role)
        sources += [{key: value for key, value in (place | reading).items() if value} for place in _places(own)]
        own.close("this type of dataset does not read it")
    return sources


def _places(own: Given) -> list[Settings]:
    asked = own.first("split", "train_on_split")
    split, files = asked and asked.value, own.value("data_files")
    places: list[Settings] = []
    for path in own.value("path", []):
        if files and (path in LOADERS or Path(path).exists()):
            inside = (
                name if Path(name).exists() or not Path(path, name).exists() else str(Path(path, name))
                for name in files
            )
            places += [{"path": name, "split": split} for name in inside]
        else:
            hub = {"split": split, "files": files, "revision": own.value("revision")}
            places += [{"path": path, "subset": name} | hub for name in own.value("name", [None])]
    return places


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
