"""One TRL run of the benchmark job. Prints a line of JSON: the loss and seconds of each step."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(time.perf_counter())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    bf16 = job["precision"] == "bf16"
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.bfloat16 if bf16 else torch.float32)
    rows = [json.loads(line) for line in Path(job["tokens"]).read_text().splitlines()]
    micro_batch = setting.pop("per_device_train_batch_size", job["batch_size"])
    timer = StepTimer()
    trainer = SFTTrainer(
        model=PeftModel.from_pretrained(base, job["adapter"], is_trainable=True) if job["adapter"] else base,
        processing_class=AutoTokenizer.from_pretrained(job["model"]),
        train_dataset=Dataset.from_list(rows),
        callbacks=[timer],
        args=SFTConfig(
            output_dir=job["output"],
            max_steps=job["steps"],
            learning_rate=job["lr"],
            lr_scheduler_type="constant",
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=job["batch_size"] // micro_batch // ranks,
            train_sampling_strategy="sequential",
            max_length=None,
            bf16=bf16,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **{"use_cpu": not torch.cuda.is_available()} | setting,
        ),
    )
    trainer.train()
    losses = [float(entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
    seconds = [end - start for start, end in zip(timer.marks, timer.marks[1:], strict=False)]
    if trainer.is_world_process_zero():
        engine = f"{trainer.accelerator.distributed_type.value} x {trainer.accelerator.num_processes}"
        print(json.dumps({"loss": losses, "seconds": seconds, "engine": engine}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
