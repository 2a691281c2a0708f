"""What the trial asks of surefit besides speed: its GPU tests, methods, objectives, faults and memory plan."""

import math
import re
import shutil
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import synthetic
from benchmarks.contestants import FALLBACK, run_surefit
from benchmarks.jobs import Config
from benchmarks.machine import ROOT
from benchmarks.processes import Failed, lines_of, measured, surefit
from benchmarks.results import Cases, Figures, Skipped
from benchmarks.speed import loss_gap
from benchmarks.worker import Worker

STEPS, ROWS = 4, 8
LORA, FULL = {"adapter": {"type": "lora"}}, {"optimizer": {"lr": 2e-5}}
METHODS = {
    "LoRA": LORA,
    "QLoRA": LORA | {"model": {"quantize": "nf4"}},
    "LoRA on int8": LORA | {"model": {"quantize": "int8"}},
    "DoRA": {"adapter": {"dora": True}},
    "soft prompt": {"adapter": {"type": "prompt"}, "optimizer": {"lr": 1e-3}},
    "LoRA, recomputed, with dropout": {"adapter": {"dropout": 0.05}, "train": {"recompute": True}},
    "LoRA with 8-bit AdamW, paged": LORA | {"optimizer": {"name": "adamw_8bit", "paged": True}},
    "in full": FULL,
}
METHODS_FOR_A_GPU = {
    "LoRA in fp16": LORA | {"train": {"precision": "fp16"}},
    "LoRA, compiled": LORA | {"train": {"compile": True}},
}
SAMPLED = {"rewards": [synthetic.REWARD], "max_new_tokens": 40}  # past the first look at the answers
OBJECTIVES = {
    "reward": ({"objective": {"type": "reward"}, "optimizer": {"lr": 2e-5}}, synthetic.pairs),
    "DPO": ({"objective": {"type": "dpo"}}, synthetic.pairs),
    "GRPO": ({"objective": SAMPLED | {"type": "grpo", "group_size": 4}}, synthetic.prompts),
    "PPO": ({"objective": SAMPLED | {"type": "ppo", "passes": 2}}, synthetic.prompts),
}
SAME_RUN = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2}  # how far two losses of one run may differ, relatively
PLANS_ERROR = 0.15
SAVED_STEP, KILLED_STEP, LAST_STEP = 8, 10, 24
HOST_ROOM_BYTES = 150 << 20


@dataclass
class Trial:
    machine: dict[str, Any]
    small: str  # the shapes of two models
    large: str
    length: int  # of the rows that fill the memory
    worker: Worker
    scratch: Path

    def tests(self) -> Cases:
        return {"pytest -m gpu": self._test}

    def methods(self) -> Cases:
        methods = METHODS | (METHODS_FOR_A_GPU if self._on_gpu else {})
        return {name: partial(self._learn, own, synthetic.dolly_like) for name, own in methods.items()}

    def objectives(self) -> Cases:
        return {name: partial(self._learn, LORA | own, rows) for name, (own, rows) in OBJECTIVES.items()}

    def faults(self) -> Cases:
        return {"kill and resume": self._resume, "out of memory": self._run_out_of_memory}

    def memory(self) -> Cases:
        runs = [("LoRA", self.large), ("QLoRA", self.large), ("in full", self.small), ("in full", self.large)]
        return {f"the plan of {shape}, {name}": partial(self._plan, METHODS[name], shape) for name, shape in runs}

    @property
    def _on_gpu(self) -> bool:
        return self.machine["device"] == "cuda"

    def _config(self, shape: str, rows: Any, own: Config, **train: Any) -> Config:
        needs_bitsandbytes = "quantize" in own.get("model", {}) or "8bit" in own.get("optimizer", {}).get("name", "")
        if needs_bitsandbytes and not find_spec("bitsandbytes"):
            raise Skipped("bitsandbytes is not installed")
        shutil.rmtree(self.scratch / "run", ignore_errors=True)
        rows = list(rows)
        data = {"train": synthetic.written(self.scratch / "rows.jsonl", rows)}
        usual = {
            "model": {"name": synthetic.llama_shaped(shape, self.scratch)[0]},
            "data": data if "input_ids" in rows[0] else data | {"chat_template": "none"},
            "train": {"steps": STEPS, "batch_size": len(rows), "device": self.machine["device"]}
            | {"precision": self.machine["precision"]}
            | train,
            "optimizer": {"schedule": "constant"},
        }
        merged = {key: usual.get(key, {}) | own.get(key, {}) for key in usual | own}
        return merged | {"output": str(self.scratch / "run")}

    def _trained(self, config: Config, room_bytes: int | None = None) -> tuple[list[dict[str, Any]], str]:
        try:
            log = self.worker.train(config, room_bytes)
            return lines_of(Path(config["output"], "metrics.jsonl")), log
        finally:
            shutil.rmtree(config["output"], ignore_errors=True)

    def _test(self) -> Figures:
        files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"\bgpu\b", file.read_text())]
        workers = ["-n", "4"] * self._on_gpu
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
        try:
            measured([*command, *workers, "-p", "no:cacheprovider", *map(str, files)], self.scratch)
        except Failed as failure:
            if not re.search(r"^(FAILED|ERROR) ", str(failure), re.MULTILINE):
                raise
        return judge_tests((self.scratch / "out").read_text(errors="replace"), self._on_gpu)

    def _learn(self, own: Config, rows: Any) -> Figures:
        """Every step has the same rows, so a loss that does not come from sampling must fall."""
        steps, log = self._trained(self._config(self.small, rows(self.small, ROWS), own))
        return judge_learning(steps, log, must_fall=rows is not synthetic.prompts)

    def _resume(self) -> Figures:
        own, rows = LORA | {"optimizer": {"lr": 1e-3}}, synthetic.dolly_like(self.small, ROWS * LAST_STEP)
        config = self._config(self.small, rows, own, steps=LAST_STEP, batch_size=ROWS, save_every=SAVED_STEP)
        unbroken, _ = self._trained(config)
        metrics = Path(config["output"], "metrics.jsonl")
        surefit("train", config, self.scratch, kill_at=KILLED_STEP)
        if (killed_at := len(lines_of(metrics))) == LAST_STEP:
            raise Failed("the run had ended before it could be killed")
        log = surefit("train", config, self.scratch).log
        if not (resumed := re.search(r"resuming from \S*step-(\d+)", log)):
            raise Failed(f"the run began again instead of resuming\n{log}")
        said = f"killed after step {killed_at}, and resumed from step {resumed[1]}"
        return self._alike(lines_of(metrics), unbroken, said)

    def _run_out_of_memory(self) -> Figures:
        """A micro-batch is asked for whose MLPs' two inner activations alone need more than there is."""
        shape, room_bytes = synthetic.SHAPES[self.small], None if self._on_gpu else HOST_ROOM_BYTES
        token_bytes = 2 * shape["num_hidden_layers"] * shape["intermediate_size"] * (2 if self._on_gpu else 4)
        count = math.ceil((room_bytes or self.machine["gpu_bytes"]) / token_bytes / self.length)
        rows = synthetic.even_rows(self.small, count, self.length)
        config = self._config(self.small, rows, LORA, steps=2, recompute=False)
        roomy, _ = self._trained(config)
        config["train"]["micro_batch_tokens"] = count * self.length
        cramped, log = self._trained(config | {"checks": {"warn": ["will-not-fit"]}}, room_bytes)
        if not (times := log.count("out of memory in")):
            raise Failed(f"{count * self.length:,} tokens at once did not run out of memory\n{log}")
        return self._alike(cramped, roomy, f"the micro-batch of {count * self.length:,} tokens was cut {times} times")

    def _alike(self, found: list[dict[str, Any]], expected: list[dict[str, Any]], said: str) -> Figures:
        curves = [[step["loss"] for step in steps] for steps in (found, expected)]
        status = "passed" if (gap := loss_gap(*curves)) <= SAME_RUN[self.machine["precision"]] else "failed"
        agreement = f"the losses differ by at most {gap:.0e}" if gap else "the losses are equal"
        return {"status": status, "note": f"{said}; {agreement}", "losses": curves}

    def _plan(self, own: Config, shape: str) -> Figures:
        if "adapter" not in own and shape == self.large:  # its checkpoint would fill a small disk several times over
            own = own | {"checks": {"rehearsal": False, "warn": ["no-disk-room"]}}
        config = self._config(shape, synthetic.even_rows(shape, ROWS, self.length), own, steps=2)
        return judge_plan(run_surefit(config, self.scratch))


def judge_tests(printed: str, on_gpu: bool) -> Figures:
    summary = printed.strip().splitlines()[-1].strip("= ")
    counts = Counter({kind.rstrip("s"): int(count) for count, kind in re.findall(r"(\d+) (\w+)", summary)})
    if counts["failed"] or counts["error"] or not counts["passed" if on_gpu else "skipped"]:
        failures = re.findall(r"^(?:FAILED|ERROR) .*", printed, re.MULTILINE)
        return {"status": "failed", "note": summary, "failures": failures, "evidence": printed[-200_000:]}
    return {"status": "passed" if on_gpu else "skipped", "note": summary}


def judge_learning(steps: list[dict[str, Any]], log: str, must_fall: bool) -> Figures:
    first, last = steps[0]["loss"], steps[-1]["loss"]
    faults = FALLBACK.findall(log)
    faults += ["a step has no gradient"] * (not all(step["grad_norm"] for step in steps))
    faults += ["the loss did not fall"] * (must_fall and not last < first)
    note = "; ".join([*faults, f"the loss went from {first:.4f} to {last:.4f}"])
    warnings = re.findall(r"^warning.*", log, re.MULTILINE)
    return {"status": "failed" if faults else "passed", "note": note, "steps": steps, "warnings": warnings}


def judge_plan(run: Figures) -> Figures:
    planned, peak = run["planned_bytes"], run["rank_bytes"]
    note = f"{planned / 1e9:.2f} GB were planned, and the peak was {peak / 1e9:.2f}: {planned / peak - 1:+.0%}"
    return run | {"status": "passed" if abs(planned / peak - 1) <= PLANS_ERROR else "failed", "note": note}
