"""Run with axolotl on the path: prints what it makes of each config file, and the keys and templates that it knows."""

import json
import sys
from pathlib import Path

import yaml
from axolotl.loaders.tokenizer import load_tokenizer
from axolotl.utils.config import normalize_cfg_datasets, normalize_config, validate_config
from axolotl.utils.data.rl import prepare_preference_datasets
from axolotl.utils.data.sft import prepare_datasets
from axolotl.utils.dict import DictDefault
from axolotl.utils.schemas import config, datasets, fsdp, trl


def rows_of(file):
    cfg = validate_config(DictDefault(yaml.safe_load(Path(file).read_text())))
    normalize_config(cfg)
    normalize_cfg_datasets(cfg)
    tokenizer = load_tokenizer(cfg)
    if cfg.rl:
        return prepare_preference_datasets(cfg, tokenizer)[0].select_columns(["prompt", "chosen", "rejected"]).to_list()
    return prepare_datasets(cfg, tokenizer)[0].select_columns(["input_ids", "labels"]).to_list()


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
    Path(result).write_text(json.dumps({"keys": known, "rows": {Path(file).stem: rows_of(file) for file in files}}))
