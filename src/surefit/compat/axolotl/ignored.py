"""Handles the keys that axolotl ignores: those that its schema lacks, and those that only other kinds of job read."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from typing import Any

from surefit.compat.axolotl.keys import KEYS
from surefit.compat.key_reader import KeyReader, is_off
from surefit.compat.key_rules import Combined, NotNeeded, Rule, Rules, Translated, Unsupported
from surefit.compat.merger import Setting
from surefit.config.load import OVERRIDE

UNKNOWN = "axolotl has no such key, and ignores it too"
UNREAD = "axolotl does not read it in this job either"

# These keys of ours change a run's speed, memory or records, but not what it learns.
INCIDENTAL = (
    *("track.", "parallel.", "train.compile", "train.recompute"),
    *("train.save_every", "train.keep_checkpoints", "train.eval_every"),
)
# These are axolotl's defaults, for the keys that are not simply off by default.
DEFAULTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("pretrain_multipack_attn", "shuffle_merged_datasets", "trl.scale_rewards"), (True,)),
    **dict.fromkeys(("num_epochs", "micro_batch_size", "gradient_accumulation_steps", "max_grad_norm"), (1,)),
    "bf16": ("auto",),
    "lr_scheduler": ("cosine",),
    "optimizer": ("adamw_torch", "adamw_torch_fused"),
    "seed": (42,),
    "sequence_len": (512,),
}
# This maps the name of a setting in transformers, peft or TRL to axolotl's keys for it, any of which may be given.
SYNONYMS = {
    other: keys.split()
    for keys, others in {
        "learning_rate": "lr",
        "num_epochs max_steps": "epochs n_epochs num_train_epochs",
        "max_steps num_epochs": "steps num_steps train_steps",
        "micro_batch_size": "per_device_train_batch_size train_batch_size",
        "sequence_len": "max_length max_seq_len max_seq_length seq_len sequence_length cutoff_len",
        "lr_scheduler": "scheduler lr_scheduler_type",
        "optimizer": "optim",
        "load_in_4bit": "load_4bit",
        "lora_r": "lora_rank",
        "lora_target_modules lora_target_linear": "target_modules",
        "lora_modules_to_save": "modules_to_save",
        "peft_use_dora": "use_dora lora_use_dora",
        "peft_use_rslora": "use_rslora lora_use_rslora",
        "neftune_noise_alpha": "neftune_alpha",
        "rl_beta dpo_beta orpo_alpha trl.beta": "beta",
    }.items()
    for other in others.split()
}


class AxolotlKeyReader(KeyReader):
    """Ignores an unknown key, as axolotl does, unless it looks like a misspelling of one that changes the training."""

    def unknown(self, name: str, setting: Setting) -> None:
        is_passed_on = name.startswith("lr_scheduler_kwargs.")  # axolotl's scheduler function would refuse it.
        if is_passed_on or setting.place.startswith(OVERRIDE) or self.is_section(name):
            super().unknown(name, setting)
            return
        meant = [key for key in SYNONYMS.get(name, ()) if key in self.rules] or _misspelled(name, self.rules)
        if not meant or self.written.intersection(meant) or _is_default(meant[0], setting.value):
            self.merger.ignore(setting, UNKNOWN)
        elif _matters(self.rules[meant[0]]):
            hint = f"axolotl would ignore it and run without {meant[0]}: rename it, or remove it"
            self.refuse_unknown(setting, meant[0], hint)
        else:
            self.merger.ignore(setting, f"{UNKNOWN}; did you mean {meant[0]}?", warns=True)


def _is_default(key: str, value: Any) -> bool:
    return value in DEFAULTS[key] if key in DEFAULTS else is_off(value)


def _misspelled(name: str, rules: Rules) -> list[str]:
    """Return the key of the same section that is one typo away, or two if it is long, as a list of one or none."""
    section, _, word = name.rpartition(".")
    siblings = (key for key in rules if "*" not in key and key.rpartition(".")[0] == section)
    typos, key = min(((_typos(word, key.rpartition(".")[2]), key) for key in siblings), default=(len(word) + 1, ""))
    length = len(_letters(key.rpartition(".")[2]))
    return [key] if key and typos <= (2 if length >= 10 else 1 if length >= 4 else 0) else []


def _typos(word: str, other: str) -> int:
    """Count the letters that were added, lost, changed or swapped. Case, separators and word order do not count."""
    if sorted(re.split(r"[\W_]+", word.lower())) == sorted(other.split("_")):
        return 0
    word, other = _letters(word), _letters(other)
    shared = sum(block.size for block in SequenceMatcher(None, word, other).get_matching_blocks())
    return max(len(word), len(other)) - shared


def _letters(word: str) -> str:
    return re.sub(r"[\W_]", "", word.lower())


def _matters(rule: Rule) -> bool:
    if isinstance(rule, Translated | Combined):
        return not rule.key.startswith(INCIDENTAL)
    return isinstance(rule, Unsupported) and rule.stops


def rules_for(values: Mapping[str, Any]) -> Rules:
    """Return the rules for this job. A feature that axolotl would leave off in it is no reason to refuse it."""

    def on(*names: str) -> bool:
        return all(values.get(name) and not is_off(values[name]) for name in names)

    rl, streams = str(values.get("rl")).lower() if on("rl") else "", on("streaming") or on("pretraining_dataset")
    keeps_best = not rl and (on("load_best_model_at_end") or on("early_stopping_patience"))
    unread = {
        "trl.*": rl not in ("grpo", "gdpo"),
        "dpo_*": not rl,
        "lora_* peft*": not on("adapter") or on("lora_model_dir"),
        "bnb_config_kwargs.*": str(values.get("adapter")).lower() != "qlora",
        "use_eaft min_sample_len dataset_shard_* lisa_* streaming": bool(rl),
        "metric_for_best_model greater_is_better": not keeps_best,
        "dataset_shard_*": not on("dataset_shard_num") or values.get("dataset_shard_idx") is None,
        "lisa_*": not on("lisa_n_layers", "lisa_step_interval"),
        "use_pose": not on("sample_packing"),
        "min_sample_len": streams,
    }
    return without(KEYS, (name for names, is_unread in unread.items() if is_unread for name in names.split()))


def without(rules: Rules, unread: Iterable[str]) -> Rules:
    """Mark the keys that match these patterns as not needed. A `Combined` key is still left to its translator."""
    patterns = list(unread)
    names = (name for name, rule in rules.items() if isinstance(rule, Translated | Unsupported))
    return rules | {name: NotNeeded(UNREAD) for name in names if any(fnmatchcase(name, each) for each in patterns)}
