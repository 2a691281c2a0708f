"""Runs a command, and measures its time and memory from outside."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

SUREFIT = [sys.executable, "-m", "surefit"]
POLL_SECONDS = 0.01
CHARACTERS_KEPT = 6000  # of the output of a command that fails


class Failed(Exception):
    """The first line says what went wrong, and any others are the evidence."""


@dataclass
class Measured:
    began: float
    printed: str = ""
    log: str = ""
    resident_bytes: list[int] = field(default_factory=list)  # the peak of each process, or of the largest alone
    gpu_bytes: int = 0
    logged_at: dict[int, float] = field(default_factory=dict)  # when the metrics came to have so many lines


def measured(command: list[str], scratch: Path, metrics: Path | None = None, kill_at: int | None = None) -> Measured:
    """Run a command to its end, or kill it and all its children once the file of `metrics` has `kill_at` lines."""
    with (scratch / "out").open("w") as out, (scratch / "err").open("w") as err, _gpu_watched(scratch) as gpu_peaks:
        found, size = Measured(time.time()), 0
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        try:
            while not (ended := os.wait4(process.pid, os.WNOHANG if metrics else 0))[0]:
                time.sleep(POLL_SECONDS)
                if metrics.exists() and (status := metrics.stat()).st_size != size:
                    size = status.st_size
                    found.logged_at[metrics.read_bytes()[:size].count(b"\n")] = status.st_mtime
                if kill_at and max(found.logged_at, default=0) >= kill_at:
                    found.resident_bytes = [peak_resident(each) for each in _family(process)]
                    break
            else:
                process.returncode = os.waitstatus_to_exitcode(ended[1])
                found.resident_bytes = [ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)]
            has_failed = bool(process.returncode)
        finally:
            kill(process)
    found.printed, found.log = ((scratch / name).read_text(errors="replace") for name in ("out", "err"))
    found.gpu_bytes = max(gpu_peaks, default=0)
    if has_failed:
        raise failure_of(found.printed + found.log, process.returncode)
    return found


def surefit(verb: str, config: dict[str, Any], scratch: Path, *more: str, kill_at: int | None = None) -> Measured:
    (scratch / "config.yml").write_text(json.dumps(config))
    command = [*SUREFIT, verb, str(scratch / "config.yml"), *more]
    return measured(command, scratch, Path(config["output"], "metrics.jsonl"), kill_at)


def failure_of(output: str, status: int | None) -> Failed:
    causes = re.findall(r"^(?:error\[.*|[\w.]*(?:Error|Exception)\b.*)", output, re.MULTILINE)
    return Failed(f"{causes[-1] if causes else f'exit status {status}'}\n{output[-CHARACTERS_KEPT:]}")


def lines_of(file: Path) -> list[dict[str, Any]]:
    """Read a file of JSON lines, less a last one that a kill has cut short."""
    return [json.loads(line) for line in file.read_text().split("\n")[:-1] if line]


def kill(process: subprocess.Popen[Any]) -> None:
    """End a process and its children, and wait until they have let go of their files and their GPU."""
    if process.returncode is not None:
        return
    family = _family(process)
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    for each in family:
        with suppress(psutil.NoSuchProcess):
            while each.is_running() and (each.status() != psutil.STATUS_ZOMBIE or each.num_threads() > 1):
                time.sleep(POLL_SECONDS)


def peak_resident(process: psutil.Process) -> int:
    """Return a process's peak resident size; or, where the system keeps no such count, its present size."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) * 1024
    with suppress(psutil.NoSuchProcess):
        return process.memory_info().rss
    return 0


def _family(process: subprocess.Popen[Any]) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


@contextmanager
def _gpu_watched(scratch: Path) -> Iterator[list[int]]:
    """Yield a list that afterwards holds the driver's readings of the bytes in use, less those in use before."""
    readings: list[int] = []
    if not (gpu := os.environ.get("CUDA_VISIBLE_DEVICES")) or not shutil.which("nvidia-smi"):
        yield readings
        return
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    before = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.strip()
    with (scratch / "gpu").open("w") as file:
        watcher = subprocess.Popen([*query, "--loop-ms=200"], stdout=file, stderr=subprocess.DEVNULL)
    try:
        yield readings
    finally:
        watcher.terminate()
        with suppress(subprocess.TimeoutExpired):
            watcher.wait(5)
        kill(watcher)
    if before.isdecimal():  # a slice of a GPU has no such reading
        lines = (scratch / "gpu").read_text().split()
        readings += [(int(line) - int(before)) << 20 for line in lines if line.isdecimal()]
