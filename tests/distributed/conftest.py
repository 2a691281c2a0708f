import hashlib
import json

import pytest

import tiny
from running import train, write_rows


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """23 rows of 50 to 200 tokens. In steps of 7, each epoch ends with 2: fewer than three ranks."""
    rows = [row | {"output": (row["output"] * 6)[: 1 + 37 * n % 290]} for n, row in enumerate(tiny.orders()[:28])]
    folder = tmp_path_factory.mktemp("uneven")
    return {
        "train": write_rows(folder / "train.jsonl", rows[:23]),
        "eval": write_rows(folder / "eval.jsonl", rows[23:]),
    }


@pytest.fixture
def config(config, uneven):
    """Ten steps, each of several micro-batches, and each clipped. Only the tests that ask for it rehearse."""
    train = config["train"] | {"steps": 10, "batch_size": 7, "micro_batch_tokens": 260}
    optimizer = {"lr": 3e-3, "clip": 0.01, "weight_decay": 0.1, "warmup_steps": 2}
    return config | {"data": uneven, "train": train, "optimizer": optimizer, "checks": {"rehearsal": False}}


@pytest.fixture
def alone(config, tmp_path_factory):
    """The output of the same run in one process. It is trained once for all layouts."""

    def output(*overrides):
        key = hashlib.sha256(json.dumps([config | {"output": None}, overrides]).encode()).hexdigest()[:16]
        folder = tmp_path_factory.getbasetemp() / f"alone-{key}"
        return folder if (folder / "model").exists() else train(config, *overrides, f"output={folder}").output

    return output
