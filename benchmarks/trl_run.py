"""One TRL run of an SFT job. TRL has no trainer for an encoder-decoder, so that gets the one that its own extend."""

import json
import os
import sys
from typing import Any

import torch
from datasets import Dataset
from peers import base_of, rows_of, train
from peft import PeftModel
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer


def arguments_of(job: dict[str, Any], setting: dict[str, Any]) -> dict[str, Any]:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    micro_batch = setting.get("per_device_train_batch_size", job["batch_size"])
    return {
        "output_dir": job["output"],
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job["batch_size"] // micro_batch // ranks,
        "bf16": job["precision"] == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | setting


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    base, tokenizer = base_of(job), AutoTokenizer.from_pretrained(job["model"])
    parts = {
        "model": PeftModel.from_pretrained(base, job["adapter"], is_trainable=True) if job["adapter"] else base,
        "processing_class": tokenizer,
        "train_dataset": Dataset.from_list(rows_of(job)),
    }
    arguments = arguments_of(job, setting) | {"max_steps": job["steps"], "train_sampling_strategy": "sequential"}
    if job.get("encoder_decoder"):
        train(Trainer(args=TrainingArguments(**arguments), data_collator=DataCollatorForSeq2Seq(tokenizer), **parts))
    else:
        train(SFTTrainer(args=SFTConfig(max_length=None, **arguments), **parts))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
