"""What the modules that run other tools share."""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig, TrainerCallback

from benchmarks.machine import versions_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LIBRARIES = ("torch", "transformers", "peft", "trl", "liger_kernel", "unsloth", "axolotl")


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(time.time())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.time())


def rows_of(job: dict[str, Any]) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]


def pairs_of(job: dict[str, Any]) -> list[dict[str, Any]]:
    """As TRL's trainers have them once they are tokenized."""
    rows = []
    for row in rows_of(job):
        chosen, rejected = row["input_ids"], row["rejected"]["input_ids"]
        start = next(at for at, label in enumerate(row["labels"]) if label != -100) if job["objective"] == "dpo" else 0
        rows.append({"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]})
    return rows


def sentiment_reward(job: dict[str, Any]) -> Callable[..., list[float]]:
    from transformers import pipeline

    dtype = DTYPES[job["precision"]]
    judge = pipeline("text-classification", job["judge"], top_k=None, dtype=dtype, batch_size=job["batch_size"])

    def positive(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        found = judge([prompt + completion for prompt, completion in zip(prompts, completions, strict=True)])
        return [next(each["score"] for each in own if each["label"] == "POSITIVE") for own in found]

    return positive


def model_of(job: dict[str, Any], padding_free: bool = False) -> Any:
    """Weights that are trained are in fp32, and frozen ones in the job's precision."""
    half = DTYPES[job["precision"]]
    options = {"dtype": half if job.get("adapter") else torch.float32} | job.get("model_config", {})
    if job.get("nf4"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=half
        )
    if padding_free and torch.cuda.is_available() and find_spec("flash_attn"):
        options["attn_implementation"] = "flash_attention_2"
    kind = AutoModelForSeq2SeqLM if job.get("encoder_decoder") else AutoModelForCausalLM
    base = kind.from_pretrained(job["model"], device_map={"": 0 if torch.cuda.is_available() else "cpu"}, **options)
    if padding_free:
        base.config.use_cache = False  # with a cache, transformers does not keep the rows of a flat batch apart
    return PeftModel.from_pretrained(base, job["adapter"], is_trainable=True) if job.get("adapter") else base


def arguments_of(job: dict[str, Any], setting: dict[str, Any]) -> dict[str, Any]:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    micro_batch = setting["per_device_train_batch_size"]
    return {
        "output_dir": job["output"],
        "learning_rate": job["lr"],
        "lr_scheduler_type": "constant",
        "gradient_accumulation_steps": job["batch_size"] // micro_batch // ranks,
        "bf16": job["precision"] == "bf16",
        "fp16": job["precision"] == "fp16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | setting


def in_order(job: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which a trainer takes surefit's steps."""
    return {"max_steps": job["steps"], "train_sampling_strategy": "sequential"}


def train(trainer: Any) -> None:
    trainer.add_callback(timer := StepTimer())
    trainer.train()
    if trainer.is_world_process_zero():
        losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
        engine = f"{trainer.accelerator.distributed_type.value} x {trainer.accelerator.num_processes}"
        report(getattr(trainer.model, "policy", trainer.model), timer.marks, losses, engine=engine)


def report(model: Any, marks: list[float], losses: list[float], **more: Any) -> None:
    """Print a line of JSON. `marks` are the times at which training began and each step ended."""
    found = {
        "loss": losses,
        "seconds": [end - start for start, end in pairwise(marks)],
        "began": marks[0],
        "gpu_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0,
        "libraries": versions_of(name for name in LIBRARIES if name in sys.modules),
        "attention": model.config._attn_implementation,
    }
    print("\n" + json.dumps(found | more), flush=True)
