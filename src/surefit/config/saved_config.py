"""Reads back the config that a run recorded, in its config.yaml or its checkpoints.

A record lists every key, so a default in it was not asked for, whereas a default that a user writes was.
"""

from collections.abc import Iterable
from typing import Any

from surefit.config.objectives import DPOConfig, PPOConfig, is_code
from surefit.config.optimizer import OptimizerConfig
from surefit.config.sections import Key, without_key

SECTIONS = {"model", "adapter", "data", "objective", "train", "optimizer", "parallel", "watchdog", "checks", "track"}
# Nobody writes all of these by hand, and no optimizer reads them all.
TELLTALES = {"name", "paged", "lr_factors", "warmup_shape", "warmup_from", "decay_end", "betas", "eps", "momentum"}


def _defaults(section: Any, *keys: str) -> dict[str, Any]:
    return {key: section.model_fields[key].default for key in keys}


# The keys that only some methods read, with their defaults.
CONDITIONAL = {
    "model": {"int8_threshold": 6.0},
    "objective": _defaults(DPOConfig, "sft_weight", "margin", "desirable_weight", "undesirable_weight")
    | _defaults(PPOConfig, "clip", "value_clip", "value_weight", "kl_horizon"),
    "optimizer": _defaults(OptimizerConfig, "betas", "eps", "momentum", "min_lr_ratio", "warmup_shape", "warmup_from"),
    "parallel": {"zero_stage": 3},
}
# The first release ran with these where they had no effect, so its records may hold any value for them.
ONCE_PASSED_OVER = {"warmup_shape", "warmup_from", "clip", "clip_high", "value_clip", "ratio", "zero_options", "config"}


def is_record(values: Any) -> bool:
    if not isinstance(values, dict) or not values.keys() >= SECTIONS:
        return False
    return all(isinstance(values[name], dict) for name in CONDITIONAL) and values["optimizer"].keys() >= TELLTALES


def without_defaults(record: dict[str, Any]) -> dict[str, Any]:
    for name, defaults in CONDITIONAL.items():
        for key, default in defaults.items() if not is_code(record[name].get("type")) else ():
            value = record[name].get(key)
            if (tuple(value) if isinstance(value, list) else value) == default:
                record = without_key(record, (name, key))
    return record


def without_passed_over(record: dict[str, Any], idle: Iterable[Key]) -> dict[str, Any]:
    """Leaves out those of the `idle` keys that a run of the first release could have."""
    if "ordinary_tokens" in record["model"]:  # every later record has this key
        return record
    for key in idle:
        record = without_key(record, key) if key[1] in ONCE_PASSED_OVER else record
    return record
