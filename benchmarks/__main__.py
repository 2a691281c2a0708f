"""Trains each job with surefit, TRL and axolotl in turn, on the same token ids from the same weights.

    pip install --no-deps --target OLD_TRL trl==1.12.0    # the last release that has PPO
    python benchmarks DATA_FOLDER --old-trl OLD_TRL --axolotl ITS_PYTHON [--jobs NAME ...]
    python benchmarks --jobs llama-1b llama-8b            # for a GPU; needs no data and no network

The folder is that of learning.py. Each run is a process of its own. Exits 1 if a loss curve differs from surefit's.
Each tool samples other answers, so the curves of GRPO and PPO are not compared.
"""

import argparse
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from arithmetic import product_rate, useful_operations
from jobs import JOBS, ON_CPU, Job

from running import Result, loaded_bytes, run_peer, run_surefit

WARM_UP_STEPS = 1
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}
# A pair's loss is a small difference between two long sums.
PAIRS_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
COLUMNS = (
    "job | run | tokens/s | each round | surefit's speed | of the limit | peak GB | above the model "
    "| surefit's share of that | s to first step | loss differs by"
)


def take_turns(job: Job, options: argparse.Namespace, scratch: Path) -> tuple[dict[str, list[Result]], float]:
    """And the best rate of matrix products that was seen between the runs."""
    results: dict[str, list[Result]] = {}
    pythons = {"TRL": sys.executable, "axolotl": options.axolotl}
    settings = job.settings | (job.slower_settings if options.all_settings else {})
    rate = 0.0
    for turn in range(options.rounds):
        results.setdefault("surefit", []).append(ours := run_surefit(job.config, scratch))
        rate = max(rate, product_rate(ours.device, ours.precision))
        for (tool, name), setting in settings.items():
            if pythons[tool] and (turn == 0 or (tool, name) in job.settings):
                asked = job.for_peers | {"precision": ours.precision, "old_trl": options.old_trl}
                theirs = run_peer(tool, pythons[tool], asked, setting, scratch)
                results.setdefault(f"{tool}, {name}", []).append(theirs)
                print(f"{tool}, {name}: {sum(theirs.seconds):.1f} s, against {sum(ours.seconds):.1f}", file=sys.stderr)
    return results, rate


def compare(name: str, options: argparse.Namespace, scratch: Path) -> bool:
    """Prints the job's rows of the table. False if the loss curves differ."""
    job = JOBS[name](options.data, options.steps, scratch)
    job.config["train"] |= {"precision": options.precision}
    results, rate = take_turns(job, options, scratch)
    ours = results["surefit"][0]
    tokens, work = sum(ours.tokens[WARM_UP_STEPS:]), useful_operations(job, ours, WARM_UP_STEPS)
    # Other work on the machine only ever slows a step, so each counts with its best round.
    seconds = {
        run: sum(map(min, list(zip(*(each.seconds for each in rounds), strict=True))[WARM_UP_STEPS:]))
        for run, rounds in results.items()
    }
    peaks = {run: min(each.peak_bytes for each in rounds) for run, rounds in results.items()}
    loaded, agreed = loaded_bytes(job.for_peers, ours, scratch), True
    allowed = (LOSS_TOLERANCE if job.for_peers["objective"] == "sft" else PAIRS_TOLERANCE)[ours.precision]
    for run, rounds in results.items():
        gaps = [abs(theirs / own - 1) for each in rounds for theirs, own in job.compared(each.losses, ours.losses)]
        agreed &= all(gap <= allowed for gap in gaps)
        cells = [
            f"{name}, {ours.precision}",
            run,
            f"{tokens / seconds[run]:.0f}",
            ", ".join(f"{tokens / sum(each.seconds[WARM_UP_STEPS:]):.0f}" for each in rounds),
            f"{seconds[run] / seconds['surefit']:.2f}x",
            f"{work / seconds[run] / rate:.0%} of {rate / 1e9:,.0f} GFLOPS",
            f"{peaks[run] / 1e9:.2f}",
            f"{(peaks[run] - loaded) / 1e9:.2f}",
            f"{(peaks['surefit'] - loaded) / (peaks[run] - loaded):.2f}x",
            f"{min(each.start_seconds for each in rounds):.1f}",
            f"{max(gaps):.0e}" if gaps else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return agreed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=ON_CPU)
    parser.add_argument("--old-trl", help="the folder that holds TRL 1.12, for PPO")
    parser.add_argument("--axolotl", metavar="PYTHON", help="of an environment that has it; else it is left out")
    parser.add_argument("--steps", type=int, default=4, choices=range(WARM_UP_STEPS + 1, 200), metavar="N")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--all-settings", action="store_true", help="once each, also the peers' defaults and others")
    parser.add_argument("--precision", choices=["auto", *LOSS_TOLERANCE], default="auto")
    options = parser.parse_args()
    if "ppo" in options.jobs and not options.old_trl:
        parser.error("ppo needs --old-trl")
    if not options.data and set(options.jobs) & set(ON_CPU):
        parser.error("these jobs need the data folder")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl")), end="\n\n")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    differing = []
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            differing += [name] * (not compare(name, options, Path(folder)))
    if differing:
        sys.exit(f"the loss curves differ in {', '.join(differing)}")


if __name__ == "__main__":
    main()
