"""One axolotl run of any job but PPO and translation, set up as its own command does. Needs axolotl's environment."""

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

from benchmarks.peers import pairs_of, rows_of, sentiment_reward, train


def rows_for(job: dict[str, Any]) -> list[dict[str, Any]]:
    """It tokenizes pairs for itself, so it is given stand-ins, and afterwards the token ids."""
    if job["objective"] == "sft":
        return [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows_of(job)]
    stand_in = {"prompt": "a", "input": "a", "system": "", "chosen": "b", "rejected": "c"}
    return rows_of(job) if job["objective"] == "grpo" else [stand_in for _ in rows_of(job)]


def objective_keys(job: dict[str, Any]) -> dict[str, Any]:
    if job["objective"] == "grpo":
        sys.modules[__name__].positive = sentiment_reward(job)  # it imports a reward by name
        sampling = {"num_generations": job["group_size"], "max_completion_length": job["max_new_tokens"]}
        return {"rl": "grpo", "trl": sampling | {"reward_funcs": [f"{__name__}.positive"], "beta": 0.04}}
    return {"sft": {}, "dpo": {"rl": "dpo"}, "reward": {"reward_model": True, "num_labels": 1}}[job["objective"]]


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    output, objective, is_half = Path(job["output"]), job["objective"], job["precision"] == "bf16"
    (output / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_for(job)))
    kind = "bradley_terry.chat_template" if objective == "reward" else None
    config = {
        "base_model": job["model"],
        "datasets": [{"path": str(output / "own.jsonl"), "ds_type": "json", "split": "train", "type": kind}],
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
    if job.get("adapter"):
        config |= {"adapter": "qlora" if job.get("nf4") else "lora", "load_in_4bit": bool(job.get("nf4"))}
        config |= {"lora_model_dir": job["adapter"], "lora_r": 16, "lora_alpha": 32, "lora_target_linear": True}
        config |= {f"lora_{part}_kernel": torch.cuda.is_available() for part in ("mlp", "qkv", "o")}
    (output / "config.yml").write_text(json.dumps(config | objective_keys(job) | setting))
    loaded = load_cfg(str(output / "config.yml"))
    if is_half and not loaded.bf16:  # on a CPU its key for that is refused, so it gets what the key would have set
        os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
        loaded.torch_dtype = torch.float32 if objective == "grpo" else torch.bfloat16  # or GPT-2's norms fail
    datasets = (load_preference_datasets if loaded.rl else load_datasets)(cfg=loaded)
    trainer = setup_model_and_trainer(loaded, datasets)[0]
    if objective in ("dpo", "reward"):
        trainer.train_dataset, trainer.args.train_sampling_strategy = Dataset.from_list(pairs_of(job)), "sequential"
    elif objective == "sft":  # it would average the micro-batches' means, which is another loss
        trainer.model_accepts_loss_kwargs = True
    train(trainer)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
