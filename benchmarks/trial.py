"""Tries surefit on a GPU, unattended: whether it works there, and how it compares with its peers.

It needs no network, and makes its models from the configs of Llama-3.2-1B and Llama-3.1-8B, in 60 GB under TMPDIR.
It goes on after a failure, and stops each part after nine minutes. The same command takes up what was not run.
With --device cpu it runs the same cases on a tiny model. Exits 1 if a case fails or is left.
"""

import argparse
import os
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import speed
from benchmarks.contestants import launchers
from benchmarks.processes import Failed
from benchmarks.results import Cases, Results, markdown
from benchmarks.trial_cases import Trial
from benchmarks.worker import Worker

PART_SECONDS, CASE_SECONDS = 540, 480


class Size(NamedTuple):
    small: str
    large: str
    length: int
    rounds: int
    steps: int


SIZES = {"cuda": Size("1b", "8b", 2048, speed.ROUNDS, speed.TIMED_STEPS), "cpu": Size("tiny", "tiny", 128, 1, 2)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", default=[""], metavar="PART", help="only those whose names begin so")


def run(options: argparse.Namespace, machine: dict[str, Any], results: Results, scratch: Path) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    size, worker = SIZES[machine["device"]], Worker(scratch)
    parts = parts_of(machine, results, worker, launchers(options.unsloth, None, None), scratch)
    if unknown := [start for start in options.parts if not any(name.startswith(start) for name in parts)]:
        raise Failed(f"no part begins with {unknown[0]}; the parts are {', '.join(parts)}")
    chosen = [cases for name, cases in parts.items() if name.startswith(tuple(options.parts))]
    results.open(machine | {"steps": size.steps}, (name for cases in chosen for name in cases))
    for cases in chosen:
        try:
            results.run(cases, PART_SECONDS, CASE_SECONDS)
        finally:
            worker.close()


def parts_of(
    machine: dict[str, Any], results: Results, worker: Worker, peers: dict[str, list[str]], scratch: Path
) -> dict[str, Cases]:
    size = SIZES[machine["device"]]
    trial = Trial(machine, size.small, size.large, size.length, worker, scratch)
    parts = {
        part.__name__: {f"{part.__name__}: {name}": case for name, case in part().items()}
        for part in (trial.methods, trial.objectives, trial.faults, trial.tests, trial.memory)
    }
    for job in (f"lora-{size.large}", f"sampling-{size.large}", f"full-{size.small}"):
        contest = speed.Contest(job, results, peers, scratch)
        parts[f"{job}-settings"] = contest.tryouts()
        parts |= {f"{job}-round-{number}": contest.round(number) for number in range(1, size.rounds + 1)}
    return {name: cases for name, cases in parts.items() if cases}


def table(results: Results) -> str:
    """Return a table of the cases, less the timed runs that went well, whose figures follow it."""
    rows = [
        (name, case["status"], f"{case['took']:.0f}" if "took" in case else "", case.get("note", ""))
        for name, case in results.cases.items()
        if case["status"] != "passed" or case.get("fallbacks") or not case.keys() & {"run", "tried_seconds", "limit"}
    ]
    cases = markdown(("case", "outcome", "seconds", "what was seen"), rows)
    return "\n\n".join(filter(None, [speed.heading(results), cases, speed.figures(results)]))
