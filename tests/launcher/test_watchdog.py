"""Real processes that freeze, die, stick, or are only slow."""

import signal
import time
from pathlib import Path

import psutil
import pytest

import surefit
from surefit.checkpoint.store import CheckpointStore

from running import COMMAND, LAYOUTS, assert_like_run, covering, summary, train
from watching import is_alive, steps_in

TWO = "parallel.processes=2"


def verdict(config):
    found = summary(config["output"])
    assert found["status"] == "stopped"
    return found["diagnosis"]


def assert_resumes(config, start, *overrides):
    """In a new launch, or with no `start` in this process: the checkpoint is the same to both."""
    last = CheckpointStore(Path(config["output"], "checkpoints")).steps()[-1]
    length = f"train.steps={last + 2}"
    if start:
        assert start(*overrides, length).status() == 0
    else:
        train(config, length, "watchdog.stall_seconds=auto")
    assert steps_in(config["output"]) == list(range(1, last + 3))


@pytest.mark.parametrize(
    ("layout", "victim", "number"),
    covering(
        [
            (layout, victim, number)
            for layout, victim in [("ddp", 1), ("fsdp", 0), ("zero3", 1)]
            for number in (signal.SIGSTOP, signal.SIGKILL)
        ],
        lambda layout, victim, number: (layout, number) in {("ddp", signal.SIGSTOP), ("fsdp", signal.SIGKILL)},
    ),
)
@pytest.mark.drill("P3")
@pytest.mark.slow
def test_a_frozen_or_killed_rank_is_named(endless, start, layout, victim, number):
    run = start(LAYOUTS[layout], TWO)
    run.until_step(endless["output"], 5)
    run.rank(victim).send_signal(number)
    assert run.status(30) == 3, run.stderr
    found = verdict(endless)
    assert (found["code"], found["rank"]) == ("stalled" if number == signal.SIGSTOP else "rank-lost", victim)
    assert ("stopped by a signal" if number == signal.SIGSTOP else "SIGKILL") in found["message"]
    assert number == signal.SIGSTOP or "it was last using 0." in found["message"]
    assert f"rank {1 - victim} on" in found["saw"]
    assert found["message"] in run.stderr
    assert_resumes(endless, start if number == signal.SIGKILL else None, LAYOUTS[layout], TWO)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "victim", "phase", "how"),
    [
        ("zero3", 1, "backward", "stuck"),
        ("ddp", 0, "forward", "spinning"),
        ("fsdp", 1, "update", "holding_the_interpreter"),
        ("zero2", 0, "saving", "stuck"),
    ],
)
@pytest.mark.drill("P6")
def test_a_stuck_rank_is_named_with_its_frame_and_where_the_others_wait(
    endless, start, tmp_path, layout, victim, phase, how
):
    run = start(LAYOUTS[layout], TWO, faults=[(victim, phase, 10, how)])
    run.until((tmp_path / "fired" / "0").exists)
    assert run.status(30) == 3, run.stderr
    found = verdict(endless)
    assert (found["code"], found["rank"]) == ("stalled", victim)
    assert ("saving after step 10" if phase == "saving" else f"{phase} of step 11") in found["message"]
    assert f" in {how}" in found["saw"]
    assert "waiting for" in found["saw"].partition(f"rank {1 - victim} on")[2].partition("\n")[0]
    assert_resumes(endless, start if phase == "saving" else None, LAYOUTS[layout], TWO)


@pytest.mark.slow
def test_one_process_is_watched_too_even_inside_a_call_that_holds_its_interpreter(endless, start):
    run = start("watchdog.stall_seconds=4", faults=[(0, "update", 7, "holding_the_interpreter")])
    assert run.status() == 3
    assert "rank 0 has made no progress for 4 s, in update of step 8" in verdict(endless)["message"]
    assert verdict(endless)["at"].endswith("in holding_the_interpreter")
    assert summary(endless["output"])["step"] == 7


@pytest.mark.slow
@pytest.mark.drill("E1")
def test_a_package_that_hangs_on_import_is_named(endless, start, tmp_path):
    (tmp_path / "site/torch_xla").mkdir(parents=True)
    (tmp_path / "site/torch_xla/__init__.py").write_text("import time\ntime.sleep(1000)")
    assert start("watchdog.stall_seconds=4", faults=[(0, "loading", 0, "hanging_import")]).status() == 3
    assert verdict(endless)["code"] == "stalled"
    assert "torch_xla/__init__.py:2" in verdict(endless)["at"]
    assert "torch_xla" in verdict(endless)["help"]


@pytest.mark.slow
def test_ranks_in_different_collectives(endless, start):
    run = start(TWO, "watchdog.stall_seconds=4", faults=[(1, "saving", 5, "stray_collective")])
    assert run.status() == 3
    assert verdict(endless)["code"] == "ranks-disagree"
    assert "waiting for gloo:all_reduce of [[3]]" in verdict(endless)["saw"]
    assert "waiting for the state to be saved" in verdict(endless)["saw"]


@pytest.mark.slow
@pytest.mark.drill("P6")
def test_slow_work_and_a_pause_of_the_whole_run_raise_no_alarm(config, start, tmp_path):
    """Each slow stretch is longer than the limit, and the other rank can only wait."""
    faults = [(0, "tokenizing", 0, "slow_rows"), (1, "loading", 0, "downloading"), (1, "forward", 0, "compiling")]
    run = start(TWO, "watchdog.stall_seconds=4", faults=faults, env={"SUREFIT_CACHE": str(tmp_path / "cache")})
    run.until((tmp_path / "fired" / "2").exists)
    run.process.send_signal(signal.SIGTSTP)
    time.sleep(4.5)
    assert run.rank(0).status() == run.rank(1).status() == psutil.STATUS_STOPPED
    run.process.send_signal(signal.SIGCONT)
    assert run.status() == 0, run.stderr
    assert len(list((tmp_path / "fired").glob("[0-9]"))) == len(faults)
    assert steps_in(config["output"]) == [1, 2, 3]
    assert run.stdout == f"{config['output']}/model\n"


@pytest.mark.slow
def test_nothing_outlives_a_killed_parent_neither_a_frozen_rank_nor_a_ranks_child(endless, start, tmp_path):
    (tmp_path / "scratch").mkdir()
    run = start(TWO, faults=[(0, "forward", 6, "waiting_for_a_child")], env={"TMPDIR": str(tmp_path / "scratch")})
    run.until_step(endless["output"], 5)
    run.until(lambda: run.rank(0).children())
    child = run.rank(0).children()[0]
    run.rank(1).suspend()
    run.process.kill()
    assert run.status(5) == -signal.SIGKILL
    run.until(lambda: not is_alive(child) and not list(tmp_path.glob("scratch/surefit-*")), 3)


@pytest.mark.slow
def test_a_terminal_that_hangs_up_or_a_closed_pipe_loses_nothing(endless, start):
    run = start(launcher=["sh", "-c", '"$@" 2>&1 | head -n 4', "sh", *COMMAND])
    run.until_step(endless["output"], 20)
    supervisor = next(child for child in psutil.Process(run.process.pid).children() if child.children())
    supervisor.send_signal(signal.SIGHUP)
    run.status(30)
    assert summary(endless["output"])["status"] == "interrupted"
    assert Path(endless["output"], f"checkpoints/step-{steps_in(endless['output'])[-1]}").exists()


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["parent", "rank"])
def test_sigterm_saves_on_every_rank_first(endless, start, whom):
    run = start(LAYOUTS["fsdp"], TWO)
    run.until_step(endless["output"], 5)
    (run.process if whom == "parent" else run.rank(1)).terminate()
    assert run.status(30) == 143
    reached = steps_in(endless["output"])[-1]
    assert (summary(endless["output"])["status"], summary(endless["output"])["step"]) == ("interrupted", reached)
    assert Path(endless["output"], f"checkpoints/step-{reached}/state-1.safetensors").exists()


@pytest.mark.slow
@pytest.mark.drill("K4", "K5")
def test_a_run_restarts_after_a_killed_save_and_a_full_disk_leaves_the_last_checkpoint(config, start, tmp_path):
    config["train"] |= {"steps": 8, "save_every": 2}
    faults = [(1, "saving", 4, "killed_in_writing"), (1, "saving", 6, "full_disk")]
    run = start(LAYOUTS["fsdp"], TWO, "watchdog.restarts=3", faults=faults)
    assert run.status() == 3
    assert "restart 1 of 3" in run.stderr
    assert "restart 2" not in run.stderr
    assert (verdict(config)["code"], verdict(config)["rank"]) == ("cannot-write", 1)
    assert "needs" in verdict(config)["saw"]
    assert sorted(path.name for path in Path(config["output"], "checkpoints").iterdir()) == ["step-2", "step-4"]
    train(config)
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'unbroken'}").output)


@pytest.mark.slow
def test_restarts_are_bounded(endless, start):
    run = start("watchdog.restarts=1", faults=[(0, "forward", 6, "killed"), (0, "forward", 8, "killed")])
    assert run.status() == 3
    assert run.stderr.count("restart 1 of 1") == 1
    assert "resuming from" in run.stderr
    assert "in forward of step 9" in verdict(endless)["message"]


def test_python_gets_a_ranks_diagnosis_as_an_exception(config):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(surefit.Diagnosis) as caught:
        surefit.train(config | {"adapter": {"targets": ["nothing"]}})
    assert (caught.value.code, caught.value.rank, caught.value.during_training) == ("bad-adapter", None, False)
    assert summary(config["output"])["status"] == "refused"
    assert signal.getsignal(signal.SIGTERM) is handler
