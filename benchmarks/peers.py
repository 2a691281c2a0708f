"""What the scripts that run other tools share. Run itself, it prints the memory that a job's loaded model takes."""

import json
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig, TrainerCallback, pipeline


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
    dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
    judge = pipeline("text-classification", job["judge"], top_k=None, dtype=dtype, batch_size=job["batch_size"])

    def positive(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        found = judge([prompt + completion for prompt, completion in zip(prompts, completions, strict=True)])
        return [next(each["score"] for each in own if each["label"] == "POSITIVE") for own in found]

    return positive


def base_of(job: dict[str, Any]) -> Any:
    """Weights that are trained are in fp32, as surefit has them."""
    half = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
    options = {"dtype": half if job.get("adapter") else torch.float32} | job.get("model_config", {})
    if job.get("nf4"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=half
        )
    kind = AutoModelForSeq2SeqLM if job.get("encoder_decoder") else AutoModelForCausalLM
    return kind.from_pretrained(job["model"], device_map={"": 0 if torch.cuda.is_available() else "cpu"}, **options)


def train(trainer: Any) -> None:
    """Prints a line of JSON."""
    trainer.add_callback(timer := StepTimer())
    trainer.train()
    found = {
        "loss": [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
        "seconds": [end - start for start, end in pairwise(timer.marks)],
        "began": timer.marks[0],
        "gpu_bytes": torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0,
        "engine": f"{trainer.accelerator.distributed_type.value} x {trainer.accelerator.num_processes}",
    }
    if trainer.is_world_process_zero():
        print("\n" + json.dumps(found), flush=True)


if __name__ == "__main__":
    model = base_of(json.loads(sys.argv[1]))
    for weight in model.parameters():
        weight.detach().max()  # a file that is mapped takes no memory until it is read
    print(torch.cuda.memory_reserved() if torch.cuda.is_available() else psutil.Process().memory_info().rss)
