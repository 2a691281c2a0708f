"""Measures what the checks add to the start of a LoRA run on SmolLM2-135M, and the guards to its steps.

    python -m benchmarks.checks DATA.jsonl [--steps 21]

Each check is timed where it is called, since the machine's drift would hide so little from a comparison of two runs.
Exits 1 if the checks take over 15 s, or the guards over 2% of the steps.
"""

# ruff: noqa: E402
import argparse
import sys
import tempfile
import time
from collections import Counter
from typing import Any

BEGAN = time.perf_counter()  # importing is part of a run's start

from surefit import api
from surefit.checks.guards import Guards
from surefit.commands import load_config
from surefit.core.events import Event, Started, Stepped
from surefit.training import preflight, rehearsal, resolve, run, trainer

MOST_SECONDS, MOST_SHARE = 15, 0.02
CHECKS = {
    "config and environment": [(load_config, "_validate")],
    "data": [(run, "check_before_loading")],
    "memory plan": [(resolve, "choose_layout"), (resolve, "plan_memory"), (trainer, "check_memory")],
    "weights and proofs": [(trainer, name) for name in ("check_weights", "check_causal", "prove_fast_path")],
    "first loss": [(Guards, "__init__"), (Guards, "begin")],
    "rehearsal": [(preflight, "rehearse"), (preflight, "_plan")],
}
WITHIN_REHEARSAL = {
    "its two updates": [(rehearsal, "_update_and_evaluate")],
    "its save, export and reload": [(rehearsal, "_save"), (rehearsal, "_export")],
}
GUARDS = [(Guards, "require_finite"), (Guards, "after_step")]
spent: Counter[str] = Counter()


def time_calls(name: str, owner: Any, attribute: str) -> None:
    function = getattr(owner, attribute)

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            spent[name] += time.perf_counter() - start

    setattr(owner, attribute, timed)


def listen(event: Event) -> None:
    if isinstance(event, Started):
        spent["start"] = time.perf_counter() - BEGAN
        for owner, attribute in GUARDS:
            time_calls("guards", owner, attribute)
    elif isinstance(event, Stepped):
        spent["steps"] += event.metrics["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=21)
    parser.add_argument("--full", action="store_true", help="train every weight; the limits are LoRA's alone")
    arguments = parser.parse_args()
    for name, places in (CHECKS | WITHIN_REHEARSAL).items():
        for owner, attribute in places:
            time_calls(name, owner, attribute)
    with tempfile.TemporaryDirectory() as output:
        config = {
            "model": {"name": "HuggingFaceTB/SmolLM2-135M"},
            "adapter": None if arguments.full else {"type": "lora"},
            "data": {"train": arguments.data, "max_length": 512, "overlong": "truncate"},
            "train": {"steps": arguments.steps, "batch_size": 8},
            "watchdog": {"enabled": False},  # so that the run stays in this process
            "output": output,
        }
        api.train_with(config, (), listen)
    checks, share = sum(spent[name] for name in CHECKS), spent["guards"] / spent["steps"]
    print("| check | seconds |\n|---|---|")
    for name in CHECKS | WITHIN_REHEARSAL:
        print(f"| {name} | {spent[name]:.2f} |")
    print(f"| all | {checks:.1f} |\n")
    start, step = spent["start"], spent["steps"] / arguments.steps
    print(f"The start takes {start:.1f} s, {start / (start - checks):.2f}x that with no checks.")
    print(f"A step takes {step:.1f} s: the checks cost {checks / step:.1f} steps, and the guards {share:.3%} of each.")
    sys.exit(not arguments.full and (checks > MOST_SECONDS or share > MOST_SHARE))


if __name__ == "__main__":
    main()
