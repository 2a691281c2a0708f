"""Merges in the DeepSpeed and accelerate files that a config names, and works out what takes several keys."""

import os
from functools import reduce
from typing import Any

from surefit.compat import accelerate, deepspeed
from surefit.compat.batch_size import settle_batch
from surefit.compat.merged_settings import Ledger
from surefit.compat.parallel import settle_layout
from surefit.config import DEFAULT_BATCH_SIZE, Config, Draft
from surefit.core.diagnoses import Diagnosis

# An accelerate file may name a DeepSpeed one, so it comes first.
FILES = {"accelerate_config": accelerate.translate, "deepspeed_config": deepspeed.translate}
UNSET = {"optimizer.decay_end": "the run's last step", "train.batch_size": str(DEFAULT_BATCH_SIZE)}


def merge(ledger: Ledger, keeps_missing: bool = False) -> None:
    """With `keeps_missing`, a file that is not here stays named, to be merged where the config is run."""
    for key, translate in FILES.items():
        named = ledger.held(f"parallel.{key}")
        if not named or not isinstance(named.value, str | os.PathLike):
            continue
        path = os.fspath(named.value)
        is_missing = not os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 - pathlib fails on odd names
        if is_missing and (stock := deepspeed.stock(path)):
            ledger.warn(
                f"there is no {path}, so the stage, offload and precision of axolotl's file by that name are used"
            )
            translate(Draft(stock, path), ledger)
        elif is_missing and keeps_missing:
            ledger.warn(f"there is no {path} here, so it is left to be merged in when the config is run")
            continue
        else:
            try:
                translate(Draft.read(path, last_wins=True), ledger)
            except Diagnosis as unreadable:
                unreadable.at = unreadable.at or named.place
                ledger.refuse(unreadable)
        del ledger.draft.values["parallel"][key]
    _settle_precision(ledger)
    ledger.take_defaults()
    try:
        settle_layout(ledger)
        settle_batch(ledger)
    except Diagnosis as bad_launch:
        ledger.refuse(bad_launch)
    _pass_over_idle(ledger)
    config = ledger.config
    for claim, key in ledger.autos:
        ledger.worked_out.append(f"{claim.name}: auto follows {key}, which is {_resolved(config, key)}")


def _pass_over_idle(ledger: Ledger) -> None:
    """Other tools accept a setting that has no effect, so it is listed and left out. One of the user's is refused."""
    for path, reason in ledger.draft.idle_keys().items():
        key = ".".join(path)
        if ledger.claims(key) and not ledger.is_overridden(key):
            ledger.draft.remove(path)
            for claim in ledger.claims(key):
                ledger.set_aside(claim, reason.partition(";")[0])


def _settle_precision(ledger: Ledger) -> None:
    """A file may also say which precision it is not."""
    offs = {precision: off for precision in ("bf16", "fp16") if (off := ledger.held(precision))}
    on = ledger.held("train.precision")
    if on and isinstance(on.value, str) and on.value in offs:
        ledger.disagree("train.precision", on, offs[on.value])
    elif len(offs) == 2 and not on:
        ledger.claim("train.precision", offs["bf16"].giving("fp32"))


def _resolved(config: Config, key: str) -> Any:
    if key == "optimizer.lr":
        return config.rate
    if key == "train.batch_size" and config.train.batch_tokens:
        return f"{config.train.batch_tokens} tokens"
    if key.startswith("parallel.zero_options."):
        return config.parallel.model_dump()["zero_options"].get(key.rpartition(".")[2], "sized from the model")
    value: Any = reduce(getattr, key.split("."), config)
    return "chosen for the hardware" if value == "auto" else UNSET.get(key, "unset") if value is None else value
