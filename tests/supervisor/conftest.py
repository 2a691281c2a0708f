import pytest

from watching import Starter


@pytest.fixture
def start(config, tmp_path):
    """Starts `surefit train` on the config as it then stands."""
    starter = Starter(config, tmp_path)
    yield starter
    for started in starter.started:
        started.close()


@pytest.fixture
def endless(config):
    config["train"] |= {"steps": 100_000, "save_every": 5, "keep_checkpoints": 1000}
    config["optimizer"] = {"lr": 1e-3, "schedule": "constant"}
    config["watchdog"] = {"stall_seconds": 10}
    return config
