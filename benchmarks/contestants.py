"""Runs surefit or a peer on a job, in a process of its own."""

import json
import os
import re
import shutil
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.jobs import Config, Setting
from benchmarks.processes import Failed, Measured, lines_of, measured, surefit
from benchmarks.results import Figures

# The module that runs each peer, and the package that it needs.
PEERS = {
    "transformers": ("transformers_run", "transformers"),
    "generate": ("generate_run", "transformers"),
    "TRL": ("trl_run", "trl"),
    "TRL 1.12": ("trl_run", None),
    "Liger": ("transformers_run", "liger_kernel"),
    "Unsloth": ("unsloth_run", "unsloth"),
    "axolotl": ("axolotl_run", "axolotl"),
}
# What a run says when a tuned path has not matched the plain one.
FALLBACK = re.compile(
    r"^.*(?:\b(?:is|are) off\b|, because (?:this model|the sliced)|stands in for|does without|are not compared).*", re.M
)


def launchers(unsloth: str | None, axolotl: str | None, old_trl: str | None) -> dict[str, list[str]]:
    """Return the Python command of each peer that is installed, here or in the environment that is given for it."""
    found = {peer: [sys.executable] for peer, (_, package) in PEERS.items() if package and find_spec(package)}
    found |= {peer: [python] for peer, python in (("Unsloth", unsloth), ("axolotl", axolotl)) if python}
    if old_trl:
        found["TRL 1.12"] = ["env", f"PYTHONPATH={old_trl}{os.pathsep}{os.environ['PYTHONPATH']}", sys.executable]
    return found


def run_surefit(config: Config, scratch: Path, times_sampling: bool = False) -> Figures:
    """The run is killed after its last step, since the peers do not save or export either."""
    output, steps = Path(config["output"]), config["train"]["steps"]
    # A step's profile is written after its metrics, and so is only sure to be there one step later.
    config = config | {"train": config["train"] | {"steps": steps + 2}}
    try:
        run = surefit("train", config, scratch, kill_at=steps + times_sampling)
        lines = lines_of(output / "metrics.jsonl")[:steps]
        profiles = [each for each in lines_of(output / "events.jsonl") if each["event"] == "Profiled"]
    finally:
        shutil.rmtree(output, ignore_errors=True)
    ends = step_ends(run.logged_at, [line["seconds"] for line in lines])
    began = ends[0] - lines[0]["seconds"]
    seconds = [end - start for start, end in pairwise([began, *ends])]
    if times_sampling:
        seconds = [each["seconds"][0]["generation"] for each in profiles if 0 < each["step"] <= steps]
    if len(seconds) != steps:
        raise Failed(f"only {len(seconds)} of {steps} steps were timed\n{run.log}")
    on_gpu = config["train"]["device"] == "cuda"
    gpu_bytes = max(run.gpu_bytes, *(each["peak_memory"][0] for each in profiles))
    return {
        "losses": [line["loss"] for line in lines],
        "seconds": seconds,
        "start_seconds": began - run.began,
        "peak_bytes": gpu_bytes if on_gpu else sum(run.resident_bytes),
        "rank_bytes": gpu_bytes if on_gpu else max(run.resident_bytes),
        "planned_bytes": _planned_bytes(run),
        "tokens": [line["tokens"] for line in lines],
        "supervised": [line["supervised_tokens"] for line in lines],
        "fallbacks": FALLBACK.findall(run.log),
    }


def step_ends(logged_at: dict[int, float], seconds: list[float]) -> list[float]:
    """Return when each step was logged, so that the work between steps counts as it does for a peer.

    A step that was logged too soon before the next to be seen alone is placed by the next one's own duration.
    """
    seen_later = min((when for lines, when in logged_at.items() if lines >= len(seconds)), default=None)
    ends = [seen_later or max(logged_at.values())]
    for step in range(len(seconds) - 1, 0, -1):
        ends.append(logged_at.get(step, ends[-1] - seconds[step]))
    return ends[::-1]


def _planned_bytes(run: Measured) -> float:
    number, unit = re.search(r"^memory: ([\d,.]+) ([GM]B)", run.log, re.MULTILINE).groups()
    return float(number.replace(",", "")) * {"GB": 1e9, "MB": 1e6}[unit]


def run_peer(peer: str, launcher: list[str], asked: dict[str, Any], setting: Setting, scratch: Path) -> Figures:
    module, output = PEERS[peer][0], scratch / "peer"
    if module == "trl_run" and asked["objective"] != "sft":
        module = "trl_alignment"
    size_key = "micro_batch_size" if peer == "axolotl" else "per_device_train_batch_size"
    own: dict[str, Any] = {size_key: setting.micro_batch, "gradient_checkpointing": setting.recompute}
    own |= {"padding_free": True} if setting.padding_free else {}
    own |= {"use_liger_kernel": True} if peer == "Liger" else {}
    output.mkdir(exist_ok=True)
    try:
        arguments = map(json.dumps, (asked | {"output": str(output)}, own))
        run = measured([*launcher, "-m", f"benchmarks.{module}", *arguments], scratch)
    finally:
        shutil.rmtree(output, ignore_errors=True)
    found = json.loads(next(line for line in run.printed.splitlines() if line.startswith('{"loss": [')))
    return {
        "losses": found["loss"],
        "seconds": found["seconds"],
        "start_seconds": found["began"] - run.began,
        "peak_bytes": max(run.gpu_bytes, found["gpu_bytes"]) if found["gpu_bytes"] else sum(run.resident_bytes),
        "libraries": found["libraries"],
        "attention": found["attention"],
    }
