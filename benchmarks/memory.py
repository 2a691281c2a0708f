"""Holds the memory plan against real runs.

    python -m benchmarks.memory DATA_FOLDER [--runs NAME ...]

The folder holds alpaca/, imdb/ and translation/, each with a train.jsonl. Linux only. The peak is the largest rank's
resident size from start to exit, read from outside. Exits 1 if any plan is off by more than 15%.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.engines import SUREFIT, measured

MOST_ERROR = 0.15
SMOL, GPT2 = "model.name=HuggingFaceTB/SmolLM2-135M", "model.name=distilbert/distilgpt2"
T5, FLAN = "model.name=google-t5/t5-small", "model.name=google/flan-t5-small"
LORA, TWO = "adapter.type=lora", "parallel.processes=2"
PAIRS = (
    "data={train: DATA/translation/train.jsonl, fields: {source: translation.en, target: translation.de}}",
    "train.batch_size=24",
)


def dolly(length: int) -> tuple[str, ...]:
    return (f"data={{train: DATA/alpaca/train.jsonl, max_length: {length}, overlong: truncate}}", "train.batch_size=4")


def blocks(length: int, batch: int = 1) -> tuple[str, ...]:
    return (f"data={{train: DATA/imdb/train.jsonl, blocks: true, max_length: {length}}}", f"train.batch_size={batch}")


RUNS = {
    "SmolLM2, LoRA, Dolly at 512": (SMOL, LORA, *dolly(512)),
    "SmolLM2, LoRA, 2048": (SMOL, LORA, *blocks(2048)),
    "SmolLM2, LoRA, 1024, recomputed": (SMOL, LORA, *blocks(1024), "train.recompute=true"),
    "SmolLM2, QLoRA, 512": (SMOL, LORA, "model.quantize=nf4", *blocks(512)),
    "SmolLM2, soft prompt, 256": (SMOL, "adapter.type=prompt", *blocks(256)),
    "SmolLM2, full, Dolly at 256": (SMOL, *dolly(256)),
    "distilgpt2, full, 1024": (GPT2, *blocks(1024)),
    "distilgpt2, int8 LoRA with dropout, 512": (GPT2, "adapter.dropout=0.05", "model.quantize=int8", *blocks(512)),
    "flan-t5-small, full, Adafactor": (FLAN, *PAIRS, "optimizer.name=adafactor"),
    "t5-small, LoRA": (T5, *PAIRS, LORA),
    "SmolLM2, full, 128, DDP x 2": (SMOL, *blocks(128, 2), TWO),
    "SmolLM2, full, 256, FSDP2 x 2": (SMOL, *blocks(256, 2), TWO, "parallel.engine=fsdp"),
    "distilgpt2, full, 256, ZeRO-1 x 2": (GPT2, *blocks(256, 2), TWO, "parallel.zero_stage=1"),
    "SmolLM2, full, 128, ZeRO-2 x 2": (SMOL, *blocks(128, 2), TWO, "parallel.zero_stage=2"),
    "SmolLM2, LoRA, 256, ZeRO-3 x 2": (SMOL, LORA, *blocks(256, 2), TWO, "parallel.engine=deepspeed"),
    "t5-small, full, ZeRO-3 x 2": (T5, *PAIRS, TWO, "parallel.engine=deepspeed"),
}


def planned_and_peak(overrides: list[str]) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        config = {"train": {"steps": 2, "precision": "fp32", "device": "cpu"}, "output": str(scratch / "run")}
        (scratch / "run.yml").write_text(json.dumps(config))
        result = measured([*SUREFIT, "train", str(scratch / "run.yml"), *overrides], scratch)
        if result.failure:
            sys.exit(f"{' '.join(overrides)}: {result.failure}")
        summary = json.loads((scratch / "run" / "summary.json").read_text())
        return summary["memory"]["planned"], max(result.peaks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", default=[""], help="only those whose name holds one of these")
    arguments = parser.parse_args()
    print("| run | planned GB | peak GB | error |\n|---|---|---|---|")
    errors = []
    for name, overrides in RUNS.items():
        if any(part in name for part in arguments.runs):
            planned, peak = planned_and_peak([each.replace("DATA", str(arguments.data)) for each in overrides])
            errors.append(planned / peak - 1)
            print(f"| {name} | {planned / 1e9:.2f} | {peak / 1e9:.2f} | {errors[-1]:+.0%} |", flush=True)
    sys.exit(max(map(abs, errors)) > MOST_ERROR)


if __name__ == "__main__":
    main()
