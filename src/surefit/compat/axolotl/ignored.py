"""The keys that axolotl ignores: those that its schema lacks, and those that it reads only in other kinds of job."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from typing import Any

from surefit.compat.axolotl.keys import KEYS
from surefit.compat.key_reader import Given, is_off
from surefit.compat.key_rules import Combined, Fate, NotNeeded, Table, Translated, Unsupported
from surefit.compat.merged_settings import OVERRIDE, Claim

UNKNOWN = "axolotl has no such key, and ignores it too"
UNREAD = "axolotl does not read it in this job either"

# Keys of ours that change a run's speed, memory or records, and not what it learns.
INCIDENTAL = (
    *("track.", "parallel.", "train.compile", "train.recompute"),
    *("train.save_every", "train.keep_checkpoints", "train.eval_every"),
)
# What axolotl takes for a key that is not given, where that is not to leave it off.
DEFAULTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("pretrain_multipack_attn", "shuffle_merged_datasets", "trl.scale_rewards"), (True,)),
    **dict.fromkeys(("num_epochs", "micro_batch_size", "gradient_accumulation_steps", "max_grad_norm"), (1,)),
    "bf16": ("auto",),
    "lr_scheduler": ("cosine",),
    "optimizer": ("adamw_torch", "adamw_torch_fused"),
    "seed": (42,),
    "sequence_len": (512,),
}
# What transformers, peft and TRL call a setting. Each has axolotl's keys for it, of which any one may be given.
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


class AxolotlKeys(Given):
    """Passes over a key that the table lacks, as axolotl does, unless it stands for a key that matters."""

    def unknown(self, name: str, claim: Claim) -> None:
        is_passed_on = name.startswith("lr_scheduler_kwargs.")  # to a function, which would refuse it
        if is_passed_on or claim.place.startswith(OVERRIDE) or self.is_section(name):
            super().unknown(name, claim)
            return
        meant = [key for key in SYNONYMS.get(name, ()) if key in self.table] or _misspelled(name, self.table)
        if not meant or self.written.intersection(meant) or _is_default(meant[0], claim.value):
            self.ledger.set_aside(claim, UNKNOWN)
        elif _matters(self.table[meant[0]]):
            hint = f"axolotl would ignore it and run without {meant[0]}: rename it, or remove it"
            self.refuse_unknown(claim, meant[0], hint)
        else:
            self.ledger.set_aside(claim, f"{UNKNOWN}; did you mean {meant[0]}?", warns=True)


def _is_default(key: str, value: Any) -> bool:
    return value in DEFAULTS[key] if key in DEFAULTS else is_off(value)


def _misspelled(name: str, table: Table) -> list[str]:
    """Return the key of the same section that is one slip away, or two if it is long, as a list of one or none."""
    section, _, word = name.rpartition(".")
    siblings = (key for key in table if "*" not in key and key.rpartition(".")[0] == section)
    slips, key = min(((_slips(word, key.rpartition(".")[2]), key) for key in siblings), default=(len(word) + 1, ""))
    length = len(_letters(key.rpartition(".")[2]))
    return [key] if key and slips <= (2 if length >= 10 else 1 if length >= 4 else 0) else []


def _slips(word: str, other: str) -> int:
    """Count the letters that were added, lost, changed or swapped. Case, separators and word order are free."""
    if sorted(re.split(r"[\W_]+", word.lower())) == sorted(other.split("_")):
        return 0
    word, other = _letters(word), _letters(other)
    shared = sum(block.size for block in SequenceMatcher(None, word, other).get_matching_blocks())
    return max(len(word), len(other)) - shared


def _letters(word: str) -> str:
    return re.sub(r"[\W_]", "", word.lower())


def _matters(fate: Fate) -> bool:
    if isinstance(fate, Translated | Combined):
        return not fate.key.startswith(INCIDENTAL)
    return isinstance(fate, Unsupported) and fate.stops


def table_for(values: Mapping[str, Any]) -> Table:
    """Return the fates of this job's keys. A feature that axolotl leaves off in it is no reason to refuse it."""

    def on(*names: str) -> bool:
        return all(values.get(name) and not is_off(values[name]) for name in names)

    rl, streams = str(values.get("rl")).lower() if on("rl") else "", on("streaming") or on("pretraining_dataset")
    unread = {
        "trl.*": rl not in ("grpo", "gdpo"),
        "dpo_*": not rl,
        "lora_* peft*": not on("adapter") or on("lora_model_dir"),
        "bnb_config_kwargs.*": str(values.get("adapter")).lower() != "qlora",
        "use_eaft min_sample_len dataset_shard_* lisa_* streaming": bool(rl),
        "metric_for_best_model greater_is_better": bool(rl)
        or not (on("load_best_model_at_end") or on("early_stopping_patience")),
        "dataset_shard_*": not on("dataset_shard_num") or values.get("dataset_shard_idx") is None,
        "lisa_*": not on("lisa_n_layers", "lisa_step_interval"),
        "use_pose": not on("sample_packing"),
        "min_sample_len": streams,
    }
    return without(
        KEYS, (pattern for patterns, is_unread in unread.items() if is_unread for pattern in patterns.split())
    )


def without(table: Table, unread: Iterable[str]) -> Table:
    """Return the table with the keys of these patterns not needed. Those that are left to a rule stay so."""
    patterns = list(unread)
    names = (name for name, fate in table.items() if isinstance(fate, Translated | Unsupported))
    return table | {name: NotNeeded(UNREAD) for name in names if any(fnmatchcase(name, each) for each in patterns)}
