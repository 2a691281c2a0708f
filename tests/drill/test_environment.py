import pytest

from running import LAYOUTS, assert_like_run, summary, train


@pytest.mark.drill("E1")
@pytest.mark.slow
def test_a_stray_torch_xla_that_sleeps_on_import(config, start, tmp_path):
    """accelerate imports it if it is installed."""
    for name, text in {
        "torch_xla/__init__.py": "import time\ntime.sleep(1000)",
        "torch_xla-2.9.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: torch_xla\nVersion: 2.9.0\n",
    }.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True)
        (tmp_path / "site" / name).write_text(text)
    run = start("adapter={}", "model.quantize=int8", "train.device=auto", "watchdog.stall_seconds=8")
    assert run.status() == 3, run.stderr
    found = summary(config["output"])["diagnosis"]
    assert found["code"] == "stalled"
    assert found["at"].endswith("torch_xla/__init__.py:2 in <module>")
    assert "torch_xla/__init__.py; fix or uninstall that package" in found["help"]


@pytest.mark.drill("E2")
@pytest.mark.slow
def test_a_stale_lock_of_an_extension(config, start, tmp_path):
    locks = [tmp_path / "extensions" / name / "lock" for name in ("cpu_adam", "deepspeed_shm_comm")]
    for lock in locks:
        lock.parent.mkdir(parents=True)
        lock.touch()
    run = start(LAYOUTS["zero2-offload"], env={"TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions")})
    assert run.status() == 0, run.stderr
    assert sorted(path for path in (tmp_path / "extensions").rglob("*") if path.is_file()) == locks
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'plain'}").output, 1e-3)


@pytest.mark.drill("E4")
@pytest.mark.slow
def test_a_first_collective_that_never_returns(config, start):
    run = start(
        "parallel.processes=2", "watchdog.stall_seconds=6", faults=[(1, "rendezvous", 0, "frozen_in_transport")]
    )
    assert run.status() == 3
    found = summary(config["output"])["diagnosis"]
    assert (found["code"], found["rank"]) == ("stalled", 1)
    assert "waiting for the test collective over gloo" in found["saw"]
    assert "model:" not in run.stderr
