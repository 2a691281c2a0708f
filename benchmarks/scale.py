"""How preparing data, starting again and resuming grow with a run, and whether its memory stays flat.

    python -m benchmarks.scale ROWS.jsonl [--rows 100000] [--steps 2000]

The rows are Alpaca's, and are repeated under new numbers. The model is a tiny one, so that it hides nothing else.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks.jobs import BASE_MODEL
from benchmarks.processes import SUREFIT, surefit

TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def config_for(rows: Path, scratch: Path) -> dict[str, Any]:
    model = {"name": BASE_MODEL, "init": "random", "config": TINY | HEADS}
    data = {"train": str(rows), "max_length": 128, "overlong": "truncate"}
    return {"model": model, "data": data, "output": str(scratch / "run")}


def preparing(source: Path, count: int, scratch: Path) -> None:
    rows = list(map(json.loads, source.read_text(encoding="utf-8").splitlines()))
    with (scratch / "rows.jsonl").open("w") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            print(json.dumps({"instruction": f"{number}. {row['instruction']}", "output": row["output"]}), file=file)
    cells = []
    for _ in range(2):
        began = time.perf_counter()
        (peak,) = surefit("data", config_for(scratch / "rows.jsonl", scratch), scratch, "--limit=1").resident_bytes
        cells += [f"{time.perf_counter() - began:.1f}", f"{peak / 1e9:.2f}"]
    print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


def training(config: dict[str, Any], steps: int, scratch: Path) -> tuple[float, dict[int, int]]:
    """Up to that step. Returns the seconds until a new step was logged, and the resident size after each."""
    (scratch / "config.yml").write_text(json.dumps(config))
    metrics, sizes, waited = Path(config["output"], "metrics.jsonl"), {}, 0.0

    def logged() -> int:
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    before, began = logged(), time.perf_counter()
    command = [*SUREFIT, "train", str(scratch / "config.yml"), f"train.steps={steps}"]
    with (scratch / "err").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as run:
        while run.poll() is None:
            time.sleep(0.05)
            if before < (step := logged()):
                waited = waited or time.perf_counter() - began
            if before < step < steps:
                sizes[step] = max(rank.memory_info().rss for rank in psutil.Process(run.pid).children())
    if run.returncode:
        raise SystemExit((scratch / "err").read_text()[-3000:])
    return waited, sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--rows", type=int, default=100_000, help="and ten times as many")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["SUREFIT_CACHE"] = str(scratch / "cache")
        print("| rows | seconds | peak GB | seconds, again | peak GB, again |\n|---|---|---|---|---|")
        for count in (options.rows, 10 * options.rows):
            preparing(options.source, count, scratch)
        config = config_for(scratch / "rows.jsonl", scratch) | {"train": {"batch_size": 2}}
        config |= {"optimizer": {"lr": 1e-3, "schedule": "constant"}}
        training(config, 10, scratch)
        early, sizes = training(config, options.steps, scratch)
        late, _ = training(config, options.steps + 10, scratch)
    print(f"\nseconds to resume: {early:.1f} at step 10, {late:.1f} at step {options.steps:,}")
    marks = [options.steps * tenth // 10 for tenth in (1, 2, 5, 8, 10)]
    highest = (max(size for step, size in sizes.items() if step <= mark) for mark in marks)
    print("peak GB so far:", ", ".join(f"{size / 1e9:.3f} at {at:,}" for at, size in zip(marks, highest, strict=True)))


if __name__ == "__main__":
    main()
