"""Merges in the DeepSpeed and accelerate files that a config names, then sets the keys that depend on several."""

import os
from functools import reduce
from typing import Any

from surefit.compat import accelerate, deepspeed
from surefit.compat.batch_size import resolve_batch
from surefit.compat.merger import Merger
from surefit.compat.parallel import resolve_layout
from surefit.config import DEFAULT_BATCH_SIZE, Config, Draft
from surefit.core.diagnoses import Diagnosis

# An accelerate file may name a DeepSpeed one, so it comes first.
FILES = {"accelerate_config": accelerate.translate, "deepspeed_config": deepspeed.translate}
UNSET = {"optimizer.decay_end": "the run's last step", "train.batch_size": str(DEFAULT_BATCH_SIZE)}


def merge(merger: Merger, allow_missing_files: bool = False) -> None:
    """With `allow_missing_files`, a missing file stays in the config, to be merged where the config is run."""
    for key, translate in FILES.items():
        named = merger.get(f"parallel.{key}")
        if not named or not isinstance(named.value, str | os.PathLike):
            continue
        path = os.fspath(named.value)
        is_missing = not os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 - pathlib fails on odd names
        if is_missing and (stock_config := deepspeed.stock_config(path)):
            merger.warn(f"{path} does not exist, so its stage, offload and precision are taken from its name")
            translate(Draft(stock_config, path), merger)
        elif is_missing and allow_missing_files:
            merger.warn(f"{path} does not exist here, so it will be merged in when the config is run")
            continue
        else:
            try:
                translate(Draft.read(path, last_wins=True), merger)
            except Diagnosis as unreadable:
                unreadable.at = unreadable.at or named.place
                merger.refuse(unreadable)
        del merger.draft.values["parallel"][key]
    _resolve_precision(merger)
    merger.apply_defaults()
    try:
        resolve_layout(merger)
        resolve_batch(merger)
    except Diagnosis as bad_launch:
        merger.refuse(bad_launch)
    _drop_unused_keys(merger)
    config = merger.config
    for setting, key in merger.autos:
        merger.derivations.append(f"{setting.name}: auto follows {key}, which is {_resolved(config, key)}")


def _drop_unused_keys(merger: Merger) -> None:
    """Other tools accept a setting that has no effect, so it is listed and dropped. One of our own keys is refused."""
    for path, reason in merger.draft.unused_keys().items():
        key = ".".join(path)
        if merger.settings_for(key) and not merger.is_overridden(key):
            merger.draft.remove(path)
            for setting in merger.settings_for(key):
                merger.ignore(setting, reason.partition(";")[0])


def _resolve_precision(merger: Merger) -> None:
    """A file may also turn a precision off. If both bf16 and fp16 are off, the precision is fp32."""
    offs = {precision: off for precision in ("bf16", "fp16") if (off := merger.get(precision))}
    on = merger.get("train.precision")
    if on and isinstance(on.value, str) and on.value in offs:
        merger.conflict("train.precision", on, offs[on.value])
    elif len(offs) == 2 and not on:
        merger.add("train.precision", offs["bf16"].with_value("fp32"))


def _resolved(config: Config, key: str) -> Any:
    if key == "optimizer.lr":
        return config.rate
    if key == "train.batch_size" and config.train.batch_tokens:
        return f"{config.train.batch_tokens} tokens"
    if key.startswith("parallel.zero_options."):
        return config.parallel.model_dump()["zero_options"].get(key.rpartition(".")[2], "sized from the model")
    value: Any = reduce(getattr, key.split("."), config)
    return "chosen for the hardware" if value == "auto" else UNSET.get(key, "unset") if value is None else value
