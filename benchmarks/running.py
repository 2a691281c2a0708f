"""Runs one tool on one job, in a process of its own, and measures it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SUREFIT = [sys.executable, "-m", "surefit"]
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Result:
    losses: list[float]
    seconds: list[float]  # of each step
    peak_bytes: int  # from start to exit: the largest resident size of any process, or what is reserved on a GPU
    start_seconds: float  # from the command to the beginning of the first step
    tokens: list[int] = field(default_factory=list)
    supervised: list[int] = field(default_factory=list)
    device: str = ""
    precision: str = ""


def measured(command: list[str], scratch: Path, awaited: Path | None = None) -> tuple[str, int, float]:
    """What it printed, its peak resident size, and the seconds until the `awaited` file had a line."""
    began, waited = time.time(), 0.0
    with (scratch / "out").open("w") as out, (scratch / "err").open("w") as err:
        pid = subprocess.Popen(command, stdout=out, stderr=err).pid
        while not (ended := os.wait4(pid, os.WNOHANG if awaited and not waited else 0))[0]:
            time.sleep(0.05)
            waited = time.time() - began if awaited and awaited.exists() and awaited.stat().st_size else 0.0
    if ended[1]:
        sys.exit(f"{command} failed:\n{(scratch / 'err').read_text()[-3000:]}")
    return (scratch / "out").read_text(), ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024), waited


def surefit(verb: str, config: dict[str, Any], scratch: Path, *more: str) -> tuple[str, int, float]:
    (scratch / "config.yml").write_text(json.dumps(config))
    return measured(
        [*SUREFIT, verb, str(scratch / "config.yml"), *more], scratch, Path(config["output"], "metrics.jsonl")
    )


def run_surefit(config: dict[str, Any], scratch: Path) -> Result:
    with tempfile.TemporaryDirectory(dir=scratch) as output:
        _, peak, until_logged = surefit("train", config | {"output": output}, scratch)
        lines = list(map(json.loads, Path(output, "metrics.jsonl").read_text().splitlines()))
        summary = json.loads(Path(output, "summary.json").read_text())
    losses, seconds, *counts = (
        [line[key] for line in lines] for key in ("loss", "seconds", "tokens", "supervised_tokens")
    )
    train = summary["definition"]["config"]["train"]
    peak = summary["memory"]["peak"] if train["device"] == "cuda" else peak
    return Result(losses, seconds, peak, until_logged - seconds[0], *counts, train["device"], train["precision"])


def run_peer(tool: str, python: str, job: dict[str, Any], setting: dict[str, Any], scratch: Path) -> Result:
    script = (
        "axolotl_run.py" if tool == "axolotl" else "trl_run.py" if job["objective"] == "sft" else "trl_alignment.py"
    )
    environment = ["env", f"PYTHONPATH={job['old_trl']}"] * (job["objective"] == "ppo")
    with tempfile.TemporaryDirectory(dir=scratch) as output:
        began, arguments = time.time(), map(json.dumps, (job | {"output": output}, setting))
        printed, peak, _ = measured([*environment, python, str(HERE / script), *arguments], scratch)
    found = json.loads(printed.splitlines()[-1])
    return Result(found["loss"], found["seconds"], found["gpu_bytes"] or peak, found["began"] - began)


def loaded_bytes(job: dict[str, Any], ours: Result, scratch: Path) -> int:
    """What a process takes that only holds the model, as it is trained."""
    asked = json.dumps(job | {"precision": ours.precision})
    return int(measured([sys.executable, str(HERE / "peers.py"), asked], scratch)[0].splitlines()[-1])
