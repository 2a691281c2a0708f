"""Trains one job with surefit and with TRL, on the same token ids from the same adapter, and compares them.

    python benchmarks/sft.py DATA.jsonl [--steps 6] [--rounds 3] [--settings NAME ...]

Each run is a process of its own, and the runs take turns. Exits 1 if any loss curve differs from surefit's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

NO_RECOMPUTATION = {"gradient_checkpointing": False}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "micro-1": NO_RECOMPUTATION | {"per_device_train_batch_size": 1},
    "micro-2": NO_RECOMPUTATION | {"per_device_train_batch_size": 2},
    "micro-2-padding-free": NO_RECOMPUTATION | {"per_device_train_batch_size": 2, "padding_free": True},
    "micro-4-padding-free": NO_RECOMPUTATION | {"per_device_train_batch_size": 4, "padding_free": True},
    "micro-1-compiled": NO_RECOMPUTATION | {"per_device_train_batch_size": 1, "torch_compile": True},
}
USUAL_SETTINGS = ["micro-1", "micro-2-padding-free", "defaults"]
BATCH_SIZE = 8
RATE = 2e-4
WARM_UP_STEPS = 1
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}
SUREFIT = [sys.executable, "-m", "surefit"]


@dataclass(frozen=True)
class Result:
    losses: list[float]
    seconds: float  # of the steps after the warm-up
    peak_bytes: int  # the process's largest resident size, from start to exit


def measured(command: list[str], scratch: Path) -> tuple[str, int]:
    with (scratch / "out").open("w") as out, (scratch / "err").open("w") as err:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=out, stderr=err).pid, 0)
    if status:
        sys.exit(f"{command} failed:\n{(scratch / 'err').read_text()[-3000:]}")
    return (scratch / "out").read_text(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def set_up(model: str, data: str, steps: int, scratch: Path) -> dict[str, Any]:
    """Tokenizes once, and takes one step to get an adapter that every run starts from."""
    config = {
        "model": {"name": model},
        "adapter": {"rank": 16},
        "data": {"train": data, "max_length": 512, "shuffle": False},
        "train": {"steps": 1, "batch_size": 1},
        "optimizer": {"lr": RATE, "schedule": "constant"},
        "output": str(scratch / "start"),
    }
    file = scratch / "config.yml"
    file.write_text(json.dumps(config))
    tokens, _ = measured([*SUREFIT, "data", str(file), "--json", f"--limit={steps * BATCH_SIZE}"], scratch)
    if len(tokens.splitlines()) < steps * BATCH_SIZE:
        sys.exit(f"{data} has fewer than {steps * BATCH_SIZE} examples")
    (scratch / "tokens.jsonl").write_text(tokens)
    measured([*SUREFIT, "train", str(file)], scratch)
    resolved = json.loads((scratch / "start" / "summary.json").read_text())["definition"]["config"]["train"]
    return {
        "model": model,
        "config": str(file),
        "tokens": str(scratch / "tokens.jsonl"),
        "adapter": str(scratch / "start" / "model"),
        "precision": resolved["precision"],
        "device": resolved["device"],
        "batch_size": BATCH_SIZE,
        "steps": steps,
        "lr": RATE,
    }


def run_surefit(job: dict[str, Any], scratch: Path) -> Result:
    overrides = {
        "data.train": "tokens",
        "adapter.init_from": "adapter",
        "train.steps": "steps",
        "train.batch_size": "batch_size",
        "output": "output",
    }
    _, peak = measured(
        [*SUREFIT, "train", job["config"], *(f"{key}={job[name]}" for key, name in overrides.items())], scratch
    )
    lines = [json.loads(line) for line in Path(job["output"], "metrics.jsonl").read_text().splitlines()]
    return Result([line["loss"] for line in lines], sum(line["seconds"] for line in lines[WARM_UP_STEPS:]), peak)


def run_trl(job: dict[str, Any], setting: dict[str, Any], scratch: Path) -> Result:
    script = str(Path(__file__).with_name("trl_run.py"))
    printed, peak = measured([sys.executable, script, json.dumps(job), json.dumps(setting)], scratch)
    found = json.loads(printed.splitlines()[-1])
    return Result(found["loss"], sum(found["seconds"][WARM_UP_STEPS:]), peak)


def report(results: dict[str, list[Result]], job: dict[str, Any]) -> bool:
    rows = Path(job["tokens"]).read_text().splitlines()[WARM_UP_STEPS * BATCH_SIZE :]
    tokens = sum(len(json.loads(row)["input_ids"]) for row in rows)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl"))
    print(f"{job['model']} on {job['device']} in {job['precision']}, {tokens:,} timed tokens a run; {libraries}\n")
    print("| run | tokens/s | each round | surefit's speed | peak host GB | surefit's memory | loss differs by |")
    print("|---|---|---|---|---|---|---|")
    speeds = {name: tokens * len(runs) / sum(run.seconds for run in runs) for name, runs in results.items()}
    peaks = {name: max(run.peak_bytes for run in runs) for name, runs in results.items()}
    curve, agreed = results["surefit"][0].losses, True
    for name, runs in results.items():
        gaps = [abs(found / ours - 1) for run in runs for found, ours in zip(run.losses, curve, strict=True)]
        agreed &= all(gap <= LOSS_TOLERANCE[job["precision"]] for gap in gaps)
        each = ", ".join(f"{tokens / run.seconds:.0f}" for run in runs)
        print(
            f"| {name} | {speeds[name]:.0f} | {each} | {speeds['surefit'] / speeds[name]:.2f}x "
            f"| {peaks[name] / 1e9:.2f} | {peaks['surefit'] / peaks[name]:.2f}x | {max(gaps):.0e} |"
        )
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="rows in any format that surefit reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=6, choices=range(WARM_UP_STEPS + 1, 1000), metavar="N")
    parser.add_argument("--rounds", type=int, default=3, help="TRL's defaults, being slow, run in the first only")
    parser.add_argument("--settings", nargs="+", choices=TRL_SETTINGS, default=USUAL_SETTINGS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        job = set_up(options.model, options.data, options.steps, scratch)
        results: dict[str, list[Result]] = {}
        for turn in range(options.rounds):
            job["output"] = str(scratch / f"round-{turn}")
            results.setdefault("surefit", []).append(run_surefit(job, scratch))
            for name in options.settings:
                if turn == 0 or name != "defaults":
                    results.setdefault(f"TRL, {name}", []).append(run_trl(job, TRL_SETTINGS[name], scratch))
            print({name: round(runs[-1].seconds, 1) for name, runs in results.items()}, file=sys.stderr)
        if not report(results, job):
            sys.exit("the loss curves differ")


if __name__ == "__main__":
    main()
