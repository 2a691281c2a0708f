"""Times DPO, reward modelling, GRPO and PPO with surefit and with TRL, generation and the reference included.

    pip install --no-deps --target OLD_TRL trl==1.12.0    # the last release that has PPO
    python benchmarks/alignment.py DATA_FOLDER --old-trl OLD_TRL [--jobs NAME ...] [--rounds 2] [--precision P]

The folder is that of learning.py. Each run is a process of its own, and the runs take turns. Exits 1 if a loss curve
on pairs differs from surefit's. Each tool samples other answers, so those of GRPO and PPO cannot be compared.
"""

import argparse
import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from learning import CHAT_MODEL, SENTIMENT, SMALL_MODEL, openings, rows_of, verdicts
from sft import SUREFIT, WARM_UP_STEPS, Result, measured

# What TRL is tried with, besides its defaults: micro-batches of these sizes, with no recomputation.
MICRO_BATCHES = {"dpo": [1, 2], "reward": [1, 2], "grpo": [16, 32], "ppo": [16, 32]}
PAIRS, ANSWERS, GROUP, NEW_TOKENS, PASSES = 8, 32, 8, 16, 4
LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}


def surefit(verb: str, config: dict[str, Any], scratch: Path, *more: str) -> tuple[str, int]:
    (scratch / "config.yml").write_text(json.dumps(config))
    return measured([*SUREFIT, verb, str(scratch / "config.yml"), *more], scratch)


def one_step(config: dict[str, Any], scratch: Path) -> str:
    """Makes a model or an adapter that both tools can start from."""
    brief = {"train": {"steps": 1, "batch_size": 1}, "output": tempfile.mkdtemp(dir=scratch)}
    return surefit("train", config | brief, scratch, "checks.rehearsal=false")[0].strip()


def on_pairs(objective: str, data: Path, steps: int, scratch: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """surefit's config, and what trl_alignment.py needs for the same job."""
    config: dict[str, Any] = {
        "model": {"name": CHAT_MODEL},
        "adapter": {"rank": 16},
        "data": {"train": str(data / "preference" / "hh_train.jsonl"), "max_length": 512, "shuffle": False},
        "objective": {"type": objective},
        "train": {"batch_size": PAIRS},
        "optimizer": {"lr": 2e-5, "schedule": "constant"},
        "output": str(scratch),
    }
    rows = scratch / f"{objective}-tokens.jsonl"
    rows.write_text(surefit("data", config, scratch, "--json", f"--limit={steps * PAIRS}")[0])
    config["adapter"]["init_from"] = adapter = one_step(config, scratch)
    return config, {"rows": str(rows), "adapter": adapter, "batch_size": PAIRS}


def on_prompts(objective: str, data: Path, scratch: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """TRL's PPO needs a reward model and a separate critic that share the policy's tokenizer, so both get them."""
    model, prompts = {"model": {"name": SMALL_MODEL}}, openings(data, scratch)["train"]
    if objective == "grpo":
        judge, own, batch = SENTIMENT["model"], {"rewards": [SENTIMENT], "group_size": GROUP}, ANSWERS // GROUP
    else:
        pairs = {"data": {"train": verdicts(data, scratch)["train"]}, "objective": {"type": "reward"}}
        judge = one_step(model | pairs, scratch)
        own, batch = {"rewards": [{"model": judge}], "critic": judge, "passes": PASSES}, ANSWERS
    own |= {"max_new_tokens": NEW_TOKENS}
    config = model | {
        "data": {"train": prompts},
        "objective": own | {"type": objective},
        "train": {"batch_size": batch},
        "optimizer": {"lr": 3e-6, "schedule": "constant"},
    }
    return config, own | {"rows": prompts, "judge": judge, "batch_size": ANSWERS}


def run_surefit(config: dict[str, Any], scratch: Path) -> tuple[Result, str]:
    """And the precision that it ran in."""
    with tempfile.TemporaryDirectory(dir=scratch) as output:
        _, peak = surefit("train", config | {"output": output}, scratch)
        lines, summary = rows_of(Path(output, "metrics.jsonl")), json.loads(Path(output, "summary.json").read_text())
    result = Result([line["loss"] for line in lines], sum(line["seconds"] for line in lines[WARM_UP_STEPS:]), peak)
    return result, summary["definition"]["config"]["train"]["precision"]


def run_trl(job: dict[str, Any], micro_batch: int | None, old_trl: str, scratch: Path) -> Result:
    setting = {"micro_batch": micro_batch, "gradient_checkpointing": False} if micro_batch else {}
    script = [sys.executable, str(Path(__file__).with_name("trl_alignment.py")), json.dumps(job), json.dumps(setting)]
    printed, peak = measured(["env", f"PYTHONPATH={old_trl}"] * (job["objective"] == "ppo") + script, scratch)
    found = json.loads(printed.splitlines()[-1])
    return Result(found["loss"], sum(found["seconds"][WARM_UP_STEPS:]), peak)


def compare(objective: str, options: argparse.Namespace, scratch: Path) -> bool:
    """Prints the job's rows of the table. False if the loss curves differ."""
    has_pairs, steps = objective in ("dpo", "reward"), options.steps
    config, job = (
        on_pairs(objective, options.data, steps, scratch) if has_pairs else on_prompts(objective, options.data, scratch)
    )
    config["train"] |= {"steps": steps, "precision": options.precision}
    job |= {"objective": objective, "model": config["model"]["name"], "lr": config["optimizer"]["lr"]}
    job |= {"steps": steps, "output": str(scratch / "trl")}
    results: dict[str, list[Result]] = {}
    for turn in range(options.rounds):
        ours, job["precision"] = run_surefit(config, scratch)
        results.setdefault("surefit", []).append(ours)
        for size in MICRO_BATCHES[objective] + [None] * (turn == 0):
            name = f"TRL, micro-batch {size}" if size else "TRL, defaults"
            results.setdefault(name, []).append(run_trl(job, size, options.old_trl, scratch))
    paces = {name: [run.seconds / (steps - WARM_UP_STEPS) for run in runs] for name, runs in results.items()}
    means = {name: sum(each) / len(each) for name, each in paces.items()}
    peaks = {name: max(run.peak_bytes for run in runs) for name, runs in results.items()}
    gaps = {
        name: max(abs(theirs / own - 1) for run in runs for theirs, own in zip(run.losses, ours.losses, strict=True))
        for name, runs in results.items()
        if has_pairs
    }
    for name in results:
        print(
            f"| {objective}, {job['precision']} | {name} | {', '.join(f'{pace:.2f}' for pace in paces[name])} "
            f"| {means[name] / means['surefit']:.2f}x | {peaks[name] / 1e9:.2f} "
            f"| {peaks['surefit'] / peaks[name]:.2f}x | {f'{gaps[name]:.0e}' if gaps else ''} |",
            flush=True,
        )
    return all(gap <= LOSS_TOLERANCE[job["precision"]] for gap in gaps.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--old-trl", help="the folder that holds TRL 1.12, for PPO")
    parser.add_argument("--jobs", nargs="+", choices=MICRO_BATCHES, default=list(MICRO_BATCHES))
    parser.add_argument("--steps", type=int, default=4, choices=range(WARM_UP_STEPS + 1, 100), metavar="N")
    parser.add_argument("--rounds", type=int, default=2, help="TRL's defaults, being slow, run in the first only")
    parser.add_argument("--precision", choices=["auto", *LOSS_TOLERANCE], default="auto")
    options = parser.parse_args()
    if "ppo" in options.jobs and not options.old_trl:
        parser.error("ppo needs --old-trl")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl")), end="\n\n")
    print("| job | run | seconds a step | surefit's speed | peak GB | surefit's memory | loss differs by |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        differing = [objective for objective in options.jobs if not compare(objective, options, Path(folder))]
    if differing:
        sys.exit(f"the loss curves differ in {', '.join(differing)}")


if __name__ == "__main__":
    main()
