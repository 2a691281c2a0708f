"""Ways to run surefit, and to read what it leaves."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from surefit import Diagnosis
from surefit.api import train_with
from surefit.config import load_config
from surefit.events import Note
from surefit.training.preparing import prepare

from tiny import ROOT

SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data files are not beside the project")
COMMAND = [sys.executable, "-m", "surefit"]


class Heard(list):
    __call__ = list.append

    @property
    def notes(self):
        return "\n".join(event.text for event in self if isinstance(event, Note))

    @property
    def warnings(self):
        return [event.text for event in self if isinstance(event, Note) and event.warning]


def train(config, *overrides, heard=None):
    return train_with(config, overrides, Heard() if heard is None else heard)


def prepared(config, *overrides, heard=None):
    return prepare(load_config(config, overrides), Heard() if heard is None else heard)


def refusal(code, function, *arguments, **options):
    with pytest.raises(Diagnosis) as caught:
        function(*arguments, **options)
    assert caught.value.code == code, caught.value
    return str(caught.value)


def command(*arguments, timeout=300, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def metrics(output, name=None):
    lines = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
    if name:
        return [line[name] for line in lines if name in line]
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


def summary(output):
    return json.loads(Path(output, "summary.json").read_text())


def weights(output):
    return {name: t for file in Path(output, "model").glob("*.safetensors") for name, t in load_file(file).items()}


def assert_same_run(one, other):
    """Bit for bit."""
    assert metrics(one) == metrics(other)
    assert weights(one)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"}
