"""Trains one config after another in one process, which saves each the seconds of starting one."""

import gc
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil

from benchmarks.processes import failure_of, kill


class Worker:
    """A run that fails ends the process, since a GPU may be of no use to it afterwards. The next starts another."""

    def __init__(self, scratch: Path) -> None:
        self._log = scratch / "worker.log"
        self._process: subprocess.Popen[str] | None = None

    def train(self, config: dict[str, Any], room_bytes: int | None = None) -> str:
        """Return what the run has shown. With `room_bytes`, the system refuses the host's memory beyond that much."""
        if not self._process:
            with self._log.open("a") as log:
                command, pipe = [sys.executable, "-m", "benchmarks.worker"], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        self._log.write_text("")
        process, is_done = self._process, False
        try:
            print(json.dumps([config, room_bytes]), file=process.stdin, flush=True)
            if not (is_done := bool(process.stdout.readline())):
                process.wait()
        finally:
            if not is_done:
                self.close()
        if not is_done:
            raise failure_of(self._log.read_text(errors="replace"), process.returncode)
        return self._log.read_text(errors="replace")

    def close(self) -> None:
        if self._process:
            kill(self._process)
        self._process = None


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch

    import surefit

    usual = resource.getrlimit(resource.RLIMIT_DATA)
    for line in sys.stdin:
        config, room_bytes = json.loads(line)
        if room_bytes:
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room_bytes, usual[1]))
        try:
            surefit.train(config | {"watchdog": {"enabled": False}})
        except surefit.Diagnosis as diagnosis:
            sys.exit(str(diagnosis))
        resource.setrlimit(resource.RLIMIT_DATA, usual)
        gc.collect()
        gc.freeze()  # every export collects garbage, and need not search the libraries again
        torch.cuda.empty_cache()
        print("done", file=replies, flush=True)


if __name__ == "__main__":
    _serve()
