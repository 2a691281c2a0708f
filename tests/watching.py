"""Starts real commands, does things to their processes, and sees what is left of them."""

import json
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from running import COMMAND, metrics

SECONDS_TO_START = 180


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Started:
    def __init__(self, command, log, env, cwd=None):
        self._log, self._seen = log, set()
        with log.open("w") as err, log.with_suffix(".out").open("w") as out:
            self.process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, env=env, cwd=cwd)
        self._root = psutil.Process(self.process.pid)

    @property
    def stderr(self):
        return self._log.read_text()

    @property
    def stdout(self):
        return self._log.with_suffix(".out").read_text()

    def rank(self, number):
        """Its process, from what the run shows at its start."""
        return psutil.Process(int(re.findall(rf"rank {number} .* pid (\d+)", self.stderr)[-1]))

    def until(self, condition, seconds=SECONDS_TO_START):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"nothing after {seconds} s:\n{self.stderr}"
            with suppress(psutil.NoSuchProcess):
                self._seen.update(self._root.children(recursive=True))
            time.sleep(0.1)

    def until_step(self, output, step):
        self.until(lambda: self.process.poll() is not None or Path(output, "checkpoints", f"step-{step}").exists())
        assert self.process.poll() is None, self.stderr

    def status(self, seconds=SECONDS_TO_START):
        """Once it and everything that it started have ended."""
        self.until(lambda: self.process.poll() is not None, seconds)
        self.until(lambda: not self._alive(), 3)
        return self.process.returncode

    def close(self):
        for process in [self._root, *self._alive()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait(30)

    def _alive(self):
        return list(filter(is_alive, self._seen))


class Starter:
    def __init__(self, config, folder):
        self.started, self._config, self._folder = [], config, folder

    def __call__(self, *overrides, launcher=COMMAND, verb="train", faults=(), env=None, cwd=None):
        file = self._folder / "run.yml"
        file.write_text(yaml.safe_dump(self._config))
        (self._folder / "fired").mkdir(exist_ok=True)
        variables = os.environ | {"FAULTS": json.dumps(faults), "FAULTS_FIRED": str(self._folder / "fired")}
        variables["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).with_name("faults")), str(self._folder / "site")])
        log = self._folder / f"{len(self.started)}.log"
        self.started.append(Started([*launcher, verb, file, *overrides], log, variables | (env or {}), cwd))
        return self.started[-1]


def steps_in(output):
    return [line["step"] for line in metrics(output) if "loss" in line]
