"""Trains a model in full under each engine, with surefit and with TRL, and measures what the watchdog costs.

    python -m benchmarks.engines DATA.jsonl [--ranks 2] [--more-ranks 4] [--steps 3] [--engines NAME ...]

Linux only. Exits 1 if any loss curve differs from that of surefit in one process.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

BATCH_SIZE = 8
RATE = 2e-5
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}
SUREFIT = [sys.executable, "-m", "surefit"]
AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")


def zero(stage: int) -> tuple[dict[str, Any], dict[str, Any], str]:
    sizes = dict.fromkeys(["reduce_bucket_size", *["stage3_prefetch_bucket_size"] * (stage == 3)], "auto")
    config = AUTO | {"zero_optimization": {"stage": stage} | sizes, "bf16": {"enabled": "auto"}}
    return {"engine": "deepspeed", "zero_stage": stage}, {"deepspeed": config, "use_cpu": False}, "DEEPSPEED"


# Our `parallel`, TRL's settings, and the name that accelerate must give the engine if TRL really ran it.
ENGINES = {
    "single": ({"engine": "single"}, {}, "NO"),
    "ddp": ({"engine": "ddp"}, {"ddp_find_unused_parameters": False}, "MULTI_"),
    "fsdp": ({"engine": "fsdp"}, {"fsdp": True, "use_cpu": False}, "FSDP"),
    "zero1": zero(1),
    "zero2": zero(2),
    "zero3": zero(3),
}


@dataclass
class Result:
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peaks: dict[int, int] = field(default_factory=dict)  # of each rank's resident size, from start to exit
    readings: list[tuple[float, float]] = field(default_factory=list)  # processor seconds in training: watching, all
    printed: str = ""
    failure: str = ""


def measured(command: list[str], scratch: Path, metrics: Path | None = None, steps: int = 0) -> Result:
    result = Result()
    with (scratch / "out").open("w") as out, (scratch / "err").open("w") as err:
        root = psutil.Popen(command, stdout=out, stderr=err)
        ranks: list[psutil.Process] = []
        while root.poll() is None:
            with suppress(psutil.Error, OSError, TypeError):  # a process has ended under our eyes
                ranks = [child for child in root.children() if "RANK" in child.environ()] or [root]
                for rank in ranks:
                    peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{rank.pid}/status").read_text())
                    result.peaks[rank.pid] = int(peak[1]) * 1024
                if metrics and 0 < len(metrics.read_text().splitlines()) < steps:
                    result.readings.append(processor_seconds(root, ranks))
            time.sleep(0.25)
    if len(result.peaks) > 1:
        result.peaks.pop(root.pid, None)
    result.printed = (scratch / "out").read_text()
    if root.returncode:
        errors = re.findall(r"^(?:\[rank\d+\]: )?(\w*(?:Error|error\[).*)", (scratch / "err").read_text(), re.M)
        result.failure = (errors or [f"exit status {root.returncode}"])[0][:160]
    return result


def processor_seconds(supervisor: psutil.Process, ranks: list[psutil.Process]) -> tuple[float, float]:
    """The supervisor and each rank's heartbeat, which is the first thread that it starts; and everything."""

    def threads(process: psutil.Process) -> list[float]:
        tasks = sorted(Path(f"/proc/{process.pid}/task").iterdir(), key=lambda task: int(task.name))
        return [int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks]

    watching, of_ranks = sum(threads(supervisor)), [threads(rank) for rank in ranks]
    return watching + sum(own[1] for own in of_ranks), watching + sum(map(sum, of_ranks))


def run_surefit(job: dict[str, Any], parallel: dict[str, Any], scratch: Path) -> Result:
    metrics = Path(job["output"], "metrics.jsonl")
    settings = [f"data.train={job['rows']}", f"parallel={json.dumps(parallel)}", f"train.steps={job['steps']}"]
    result = measured([*SUREFIT, "train", job["config"], *settings], scratch, metrics, job["steps"])
    if result.failure:
        sys.exit((scratch / "err").read_text()[-3000:])
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    result.losses, result.seconds = [line["loss"] for line in lines], [line["seconds"] for line in lines]
    resolved = json.loads(metrics.with_name("summary.json").read_text())["definition"]["config"]["train"]
    job.update(precision=resolved["precision"], device=resolved["device"])
    shutil.rmtree(job["output"])
    return result


def run_trl(job: dict[str, Any], engine: str, ranks: int, scratch: Path) -> Result:
    """At the fastest setting that was found for it in fp32."""
    _, setting, expected = ENGINES[engine]
    setting = setting | {"gradient_checkpointing": False, "per_device_train_batch_size": 2, "padding_free": True}
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    if ranks > 1 and job["device"] == "cpu":
        setting["ddp_backend"] = "gloo"
    arguments = ["-m", "benchmarks.trl_run", json.dumps(job), json.dumps(setting)]
    result = measured([sys.executable, *launcher, *arguments], scratch)
    shutil.rmtree(job["output"], ignore_errors=True)
    if not result.failure:
        found = json.loads(next(line for line in result.printed.splitlines() if line.startswith('{"loss": [')))
        result.losses, result.seconds = found["loss"], found["seconds"]
        if not (found["engine"].startswith(expected) and found["engine"].endswith(f" x {ranks}")):
            result.failure = f"it ran as {found['engine']} instead"
    return result


def set_up(model: str, data: str, steps: int, scratch: Path) -> dict[str, Any]:
    config = {
        "model": {"name": model},
        "data": {"train": data, "max_length": 256, "overlong": "truncate", "shuffle": False},
        "train": {"batch_size": BATCH_SIZE},
        "optimizer": {"lr": RATE, "schedule": "constant"},
        "output": str(scratch / "run"),
    }
    (scratch / "config.yml").write_text(json.dumps(config))
    listing = [*SUREFIT, "data", str(scratch / "config.yml"), "--json", f"--limit={steps * BATCH_SIZE}"]
    (scratch / "tokens.jsonl").write_bytes(subprocess.run(listing, stdout=subprocess.PIPE, check=True).stdout)
    paths = {"config": str(scratch / "config.yml"), "rows": str(scratch / "tokens.jsonl"), "output": config["output"]}
    return paths | {"model": model, "adapter": None, "batch_size": BATCH_SIZE, "steps": steps, "lr": RATE}


def row(engine: str, ranks: int, tokens: int, ours: Result, theirs: Result | None) -> str:
    def speed(result: Result) -> float:
        return tokens / sum(result.seconds[1:])

    (first_watching, first_all), (watching, everything) = ours.readings[0], ours.readings[-1]
    peak = max(ours.peaks.values())
    cells = [engine, str(ranks), f"{speed(ours):.0f}", f"{peak / 1e9:.2f}"]
    cells.append(f"{(watching - first_watching) / (everything - first_all):.2%}")
    if theirs and not theirs.failure:
        their_peak = max(theirs.peaks.values())
        cells += [f"{speed(theirs):.0f}", f"{their_peak / 1e9:.2f}"]
        cells += [f"{speed(ours) / speed(theirs):.2f}x", f"{peak / their_peak:.2f}x"]
    else:
        cells += [theirs.failure if theirs else "", "", "", ""]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="rows in any format that surefit reads")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument(
        "--steps", type=int, default=3, choices=range(3, 1000), metavar="N", help="the first is untimed"
    )
    parser.add_argument("--ranks", type=int, default=2, choices=(2, 4))
    parser.add_argument("--more-ranks", type=int, nargs="*", default=[4], help="for the sharding engines, without TRL")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # DeepSpeed under TRL looks for ninja
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "deepspeed", "trl")), end="\n\n")
    print("| engine | ranks | tokens/s | GB a rank | watching | TRL tokens/s | TRL GB | our speed | our memory |")
    print("|---|---|---|---|---|---|---|---|---|")
    curves = []
    with tempfile.TemporaryDirectory() as folder:
        job = set_up(options.model, options.data, options.steps, Path(folder))
        rows = Path(job["rows"]).read_text().splitlines()[BATCH_SIZE:]
        tokens = sum(len(json.loads(line)["input_ids"]) for line in rows)
        runs = [(engine, 1 if engine == "single" else options.ranks, True) for engine in options.engines]
        sharding = [engine for engine in options.engines if engine not in ("single", "ddp")]
        runs += [(engine, ranks, False) for ranks in options.more_ranks for engine in sharding]
        for engine, ranks, with_trl in runs:
            ours = run_surefit(job, ENGINES[engine][0] | {"processes": ranks}, Path(folder))
            theirs = run_trl(job, engine, ranks, Path(folder)) if with_trl else None
            curves += [result.losses for result in (ours, theirs) if result and not result.failure]
            print(row(engine, ranks, tokens, ours, theirs), flush=True)
    gap = max(abs(found / first - 1) for curve in curves for found, first in zip(curve, curves[0], strict=True))
    print(
        f"\n{job['model']} on {job['device']} in {job['precision']}, {tokens:,} timed tokens; losses within {gap:.0e}"
    )
    if gap > LOSS_TOLERANCE[job["precision"]]:
        sys.exit("the loss curves differ")


if __name__ == "__main__":
    main()
