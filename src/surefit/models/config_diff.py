"""Compares two `transformers` configs by the settings that decide what a model computes."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from surefit.config.model import DROPOUT_KEY

NO_EFFECT = {
    *("architectures", "transformers_version", "dtype", "torch_dtype", "use_cache", "return_dict", "pretraining_tp"),
    *("initializer_range", "initializer_factor", "init_std", "output_attentions", "output_hidden_states"),
    *("id2label", "label2id", "problem_type", "chunk_size_feed_forward", "task_specific_params"),
    *("max_window_layers", "cache_implementation", "gradient_checkpointing"),
}
TOKEN_IDS = {"bos_token_id", "eos_token_id", "pad_token_id"}  # only an encoder-decoder builds its inputs from them
# Code that all architectures share reads these, whether or not an architecture's own files name them.
READ_BY_ALL_MODELS = {
    *("model_type", "auto_map", "quantization_config", "is_encoder_decoder", "is_causal", "tie_word_embeddings"),
    *("rope_parameters", "partial_rotary_factor", "head_dim", "sliding_window", "layer_types", "attention_chunk_size"),
}
TRAINING_ONLY = re.compile(rf"{DROPOUT_KEY.pattern}|loss_coef$|output_router_logits")


def config_changes(was: Any, now: Any, training: bool, prefix: str = "") -> list[str]:
    """Describe each difference that matters. Dropout and auxiliary losses matter only in `training`."""
    old, new = (json.loads(config.to_json_string(use_diff=False)) for config in (was, now))
    changes = []
    for key in sorted(old | new):
        if old.get(key) == new.get(key):
            continue
        parts = vars(was).get(key), vars(now).get(key)
        if all(isinstance(part, PreTrainedConfig) for part in parts):
            changes += config_changes(parts[0], parts[1], training, f"{prefix}{key}.")
        elif _matters(key, now, training):
            changes += _describe_change(prefix + key, old.get(key), new.get(key))
    return changes


def _describe_change(key: str, was: Any, now: Any) -> list[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        names = [name for name in was | now if not name.startswith("_")]
        if "rope_type" in was and "rope_type" in now:  # older releases also wrote it as `type`
            names = [name for name in names if name != "type"]
        return [line for name in names for line in _describe_change(f"{key}.{name}", was.get(name), now.get(name))]
    return [f"{key} was {was} and is now {now}"] * (was != now)


def _matters(key: str, config: Any, training: bool) -> bool:
    if key.startswith("_") or key in NO_EFFECT or (key in TOKEN_IDS and not config.is_encoder_decoder):
        return False
    if TRAINING_ONLY.search(key) and not training:
        return False
    if key == "max_position_embeddings":  # a plain rotary embedding is the same at any length
        return (getattr(config, "rope_parameters", None) or {}).get("rope_type") != "default"
    if key in READ_BY_ALL_MODELS or key in inspect.signature(type(config)).parameters:
        return True
    # Tools leave keys of their own in a config. Such a key matters only if the architecture's code reads it.
    read = re.compile(rf"""config\.{re.escape(key)}\b|(config|self), ["']{re.escape(key)}["']""")
    sources = Path(inspect.getfile(type(config))).parent.glob("*.py")
    return any(read.search(source.read_text(encoding="utf-8")) for source in sources)
