"""One axolotl run of an SFT job or of DPO, set up as its own command does. Needs axolotl's environment."""

import json
import os
import sys
from pathlib import Path
from typing import Any

os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"

import torch
from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets, load_preference_datasets
from axolotl.train import setup_model_and_trainer
from datasets import Dataset
from peers import pairs_of, rows_of, train


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    output, is_dpo = Path(job["output"]), job["objective"] == "dpo"
    is_half = job["precision"] == "bf16"
    # Its DPO tokenizes for itself, so it is given stand-ins, and afterwards the token ids.
    stand_in = {"prompt": "a", "chosen": "b", "rejected": "c"}
    rows = [stand_in if is_dpo else row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows_of(job)]
    (output / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "base_model": job["model"],
        "datasets": [{"path": str(output / "own.jsonl"), "ds_type": "json", "split": "train", "type": None}],
        "dataset_prepared_path": str(output / "prepared"),
        "dataset_num_proc": 1,
        "special_tokens": {"pad_token": "<|endoftext|>"},
        "sequence_len": 4096,
        "pad_to_sequence_len": False,
        "curriculum_sampling": True,
        "shuffle_merged_datasets": False,
        "gradient_accumulation_steps": job["batch_size"] // setting["micro_batch_size"],
        "max_steps": job["steps"],
        "learning_rate": job["lr"],
        "lr_scheduler": "constant",
        "optimizer": "adamw_torch_fused",
        "max_grad_norm": 1.0,
        "bf16": is_half and torch.cuda.is_available(),
        "sdp_attention": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": str(output),
    }
    if job["adapter"]:
        config |= {"adapter": "qlora" if job.get("nf4") else "lora", "load_in_4bit": bool(job.get("nf4"))}
        config |= {"lora_model_dir": job["adapter"], "lora_r": 16, "lora_alpha": 32, "lora_target_linear": True}
        config |= {f"lora_{part}_kernel": torch.cuda.is_available() for part in ("mlp", "qkv", "o")}
    (output / "config.yml").write_text(json.dumps(config | {"rl": "dpo" if is_dpo else None} | setting))
    loaded = load_cfg(str(output / "config.yml"))
    if is_half and not loaded.bf16:  # on a CPU its key for that is refused, so it gets what the key would have set
        loaded.torch_dtype, os.environ["ACCELERATE_MIXED_PRECISION"] = torch.bfloat16, "bf16"
    trainer = setup_model_and_trainer(loaded, (load_preference_datasets if is_dpo else load_datasets)(cfg=loaded))[0]
    if is_dpo:
        trainer.train_dataset, trainer.args.train_sampling_strategy = Dataset.from_list(pairs_of(job)), "sequential"
    else:  # it would average the micro-batches' means, which is another loss
        trainer.model_accepts_loss_kwargs = True
    train(trainer)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
