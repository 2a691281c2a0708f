"""Run with axolotl on the path: prints what it makes of each config file, and the keys and templates that it knows."""

import json
import sys
from pathlib import Path

import yaml
from axolotl.loaders.tokenizer import load_tokenizer
from axolotl.prompt_strategies import dpo
from axolotl.utils.config import normalize_cfg_datasets, normalize_config, validate_config
from axolotl.utils.data.shared import load_dataset_with_config
from axolotl.utils.data.utils import handle_long_seq_in_dataset
from axolotl.utils.data.wrappers import get_dataset_wrapper
from axolotl.utils.dict import DictDefault
from axolotl.utils.schemas import config, datasets, fsdp, trl


def loaded(file):
    cfg = validate_config(DictDefault(yaml.safe_load(Path(file).read_text())))
    normalize_config(cfg)
    normalize_cfg_datasets(cfg)
    return cfg, load_tokenizer(cfg)


def rows_of(cfg, tokenizer):
    cfg.dataset_num_proc = None  # its own pipeline starts new processes for each dataset, which takes seconds
    (entry,) = cfg.datasets
    rows = load_dataset_with_config(entry, False)
    if cfg.rl:
        transform = dpo.load(entry.type if isinstance(entry.type, str) else "user_defined.default", cfg, dataset_idx=0)
        return list(map(transform, rows))
    base, _, style = entry.type.partition(":") if isinstance(entry.type, str) else (None, None, None)
    rows, _ = get_dataset_wrapper(entry, tokenizer, cfg, base, rows, style or None)
    rows = handle_long_seq_in_dataset(rows, cfg.sequence_len, cfg).select_columns(["input_ids", "labels"])
    return [row for row in rows if set(row["labels"]) != {-100}]  # as its trainer does


def names(*models, prefix=""):
    return [prefix + (field.alias or name) for model in models for name, field in model.model_fields.items()]


if __name__ == "__main__":
    result, *files = sys.argv[1:]
    known = {
        "job": names(config.AxolotlInputConfig)
        + names(trl.TRLConfig, prefix="trl.")
        + names(fsdp.FSDPConfig, prefix="fsdp_config."),
        "dataset": names(datasets.SFTDataset, datasets.DPODataset, datasets.KTODataset, datasets.PretrainingDataset),
        "type": names(datasets.UserDefinedPrompterType, datasets.UserDefinedDPOType, datasets.UserDefinedKTOType),
    }
    rows, special = {}, {}
    for file in map(Path, files):
        cfg, tokenizer = loaded(file)
        rows[file.stem] = rows_of(cfg, tokenizer)
        special[file.stem] = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
    Path(result).write_text(json.dumps({"keys": known, "rows": rows, "special": special}))
