"""Reads a saved adapter without loading a model, and works out what a run that continues it inherits."""

from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.utils import cached_file

from surefit.config import Adapter, LoraAdapter, PromptAdapter
from surefit.config.model import is_pattern
from surefit.core.diagnoses import Diagnosis, describe
from surefit.models.submodules import missing_head_error, score_heads

PREFIX = "base_model.model."  # Tensor names in a LoRA file start with this, and a soft prompt's with "base_model.".
# This maps our config keys to peft's.
LORA_KEYS = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout", "rslora": "use_rslora", "dora": "use_dora"}


def inherit_adapter_settings(adapter: Adapter) -> Adapter:
    """Copy the settings of the adapter in `init_from`, and refuse any given setting that contradicts them."""
    if not adapter.init_from:
        return adapter
    stored = stored_config(adapter.init_from)
    if stored.peft_type != {"lora": "LORA", "prompt": "PROMPT_TUNING"}[adapter.type]:
        message = f"adapter.type is {adapter.type}, but {adapter.init_from} holds a {stored.peft_type.value} adapter"
        raise Diagnosis("bad-adapter", message)
    if isinstance(adapter, PromptAdapter):
        values = {"virtual_tokens": stored.num_virtual_tokens}
    else:
        values = {key_name: getattr(stored, peft_key) for key_name, peft_key in LORA_KEYS.items()}
        targets = [stored.target_modules] if isinstance(stored.target_modules, str) else stored.target_modules
        values |= {"targets": sorted(targets or []), "modules_to_save": sorted(stored.modules_to_save or [])}
    for key in sorted(adapter.model_fields_set & values.keys()):
        given = getattr(adapter, key)
        if key == "dropout" or (key == "targets" and not are_plain_names(adapter)):  # Targets are checked later.
            values[key] = given
        elif (sorted(given) if isinstance(given, list) else given) != values[key]:
            message = f"adapter.{key} is {given}, but {adapter.init_from} was made with {values[key]}"
            raise Diagnosis("bad-adapter", message, help=f"remove adapter.{key}")
    return adapter.with_values(**values)


def are_plain_names(adapter: Adapter) -> bool:
    """Return whether the targets are plain layer names, which `peft` reads as we do."""
    if not isinstance(adapter, LoraAdapter) or isinstance(adapter.targets, str) or adapter.layers:
        return False
    return not any(is_pattern(target) or target == "all-linear" for target in adapter.targets)


def stored_config(name: str) -> Any:
    try:
        return peft.PeftConfig.from_pretrained(name)
    except Exception as error:
        hint = f"did you mean {Path(name, 'model')}?" if Path(name, "model").is_dir() else ""
        raise Diagnosis("bad-adapter", f"there is no adapter at {name}", saw=describe(error), help=hint) from error


def _trained_token_ids(config: Any) -> set[int]:
    rows = getattr(config, "trainable_token_indices", None) or []
    return {row for listed in rows.values() for row in listed} if isinstance(rows, dict) else set(rows)


def with_token_rows(config: Any, base: Any, rows: dict[str, list[int]]) -> dict[str, list[int]]:
    """Return the adapter's trainable rows by layer, with those of `rows` that it lacks after its own."""
    existing = config.trainable_token_indices or {}
    if not isinstance(existing, dict):  # A bare list refers to the input embeddings.
        existing = {
            next(name for name, layer in base.named_modules() if layer is base.get_input_embeddings()): existing
        }
    joined = dict(existing)
    for layer, tokens in rows.items():
        name = next((ending for ending in existing if f".{layer}".endswith(f".{ending}")), layer)
        joined[name] = list(dict.fromkeys([*existing.get(name, []), *tokens]))
    return joined


def grow_to_fit(
    stored: dict[str, torch.Tensor], fresh: dict[str, torch.Tensor], vocab_size: int
) -> dict[str, torch.Tensor]:
    """Return the stored tensors, extended with the fresh values for tokens that were added since they were saved."""
    result = dict(stored)
    for key, tensor in fresh.items():
        is_rows = "trainable_tokens_delta" in key
        if key not in stored and is_rows:
            result[key] = tensor.detach().clone()
        elif key in stored and stored[key].ndim == tensor.ndim and stored[key].shape != tensor.shape:
            sizes = zip(stored[key].shape, tensor.shape, strict=True)
            may_grow = (len(tensor), vocab_size) if is_rows else (vocab_size,)
            if all(was == now or (was < now and now in may_grow) for was, now in sizes):
                result[key] = tensor.detach().to(torch.float32, copy=True)
                result[key][tuple(map(slice, stored[key].shape))] = stored[key]
    return result


def adapter_has_vocab_size(name: str, vocab_size: int) -> bool:
    """Return whether the adapter was trained with embeddings for this many tokens."""
    if vocab_size - 1 in _trained_token_ids(stored_config(name)):
        return True
    return any(vocab_size in tensor.shape for tensor in stored_weights(name).values())


def stored_weights(name: str) -> dict[str, torch.Tensor]:
    try:
        return load_file(cached_file(name, "adapter_model.safetensors"))
    except (OSError, SafetensorError) as error:
        message = f"cannot read adapter_model.safetensors in {name} (pickled weights are never read)"
        raise Diagnosis("bad-adapter", message, saw=describe(error)) from error


def count_labels(name: str, classifier: Any) -> int:
    """Return the number of outputs of the adapter's score head."""
    stored = {key.removeprefix(PREFIX).removeprefix("base_model."): t for key, t in stored_weights(name).items()}
    heads = [head for head in score_heads(classifier) if not head.endswith(".pooler")]
    keys = [f"{head}.{key}" for head in heads for key, _ in classifier.get_submodule(head).named_parameters()]
    if missing := [key for key in keys if key not in stored]:
        raise missing_head_error(name, missing[0])
    return len(stored[keys[-1]])
