"""One Unsloth run of an SFT job, set up as its notebooks do. Without a GPU, Unsloth chooses its CPU back end."""

# isort: off
from unsloth import FastLanguageModel  # it patches the libraries below, so it comes first

# isort: on
import json
import sys
from pathlib import Path
from typing import Any

from datasets import Dataset
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from trl import SFTConfig, SFTTrainer

from benchmarks.peers import DTYPES, arguments_of, in_order, rows_of, train


def main(job: dict[str, Any], setting: dict[str, Any]) -> None:
    rows = rows_of(job)
    # Unsloth cuts a padding-free micro-batch at this length, and not each of its rows.
    longest = max(len(row["input_ids"]) for row in rows) * setting["per_device_train_batch_size"]
    recompute = {"use_gradient_checkpointing": setting["gradient_checkpointing"] and "unsloth"}
    model, tokenizer = FastLanguageModel.from_pretrained(
        job["model"],
        max_seq_length=longest,
        dtype=DTYPES[job["precision"]],
        load_in_4bit=job["nf4"],
        full_finetuning=not job["adapter"],
        use_exact_model_name=True,
        **recompute,
    )
    if job["adapter"]:
        lora = json.loads(Path(job["adapter"], "adapter_config.json").read_text())
        weights = load_file(Path(job["adapter"], "adapter_model.safetensors"))
        targets = sorted({name.split(".lora_")[0].rpartition(".")[2] for name in weights})
        model = FastLanguageModel.get_peft_model(
            model, r=lora["r"], lora_alpha=lora["lora_alpha"], target_modules=targets, **recompute
        )
        if unused := set_peft_model_state_dict(model, weights).unexpected_keys:
            raise RuntimeError(f"the adapter's {unused[0]} has no place in Unsloth's model")
    arguments = SFTConfig(max_length=None, **arguments_of(job, setting), **in_order(job))
    train(SFTTrainer(model=model, processing_class=tokenizer, train_dataset=Dataset.from_list(rows), args=arguments))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]))
