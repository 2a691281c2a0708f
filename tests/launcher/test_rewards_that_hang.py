"""Reward functions that run code: some never return, some are only slow, and some leave processes behind."""

import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from surefit.launcher.process_activity import READINGS_PER_ANSWER, ActivityMonitor, ProcessActivity, is_progress
from surefit.launcher.rank_status import RankStatus

from running import assert_like_run, assert_same_run, summary, train
from watching import is_alive

REWARD = """
import os, signal, subprocess, sys, time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent

def python(code, **options):
    child = subprocess.Popen([sys.executable, "-S", "-c", code], **options)
    print(child.pid, file=open(HERE / "pids", "a"), flush=True)
    return child

def spin():
    python("while True: pass", start_new_session=True, env={}).wait()

def spin_in_a_thread():
    if os.environ["RANK"] == "1":
        with ThreadPoolExecutor() as pool:
            pool.submit(spin).result()

def ignore_signals():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    while True:
        try:
            python("import time; time.sleep(1000)").wait()
        except BaseException:
            pass

def time_out_again_and_again():
    daemon = f"setsid sleep 1000 & echo $! >> {HERE / 'pids'}"
    subprocess.run(daemon, shell=True, stdout=subprocess.DEVNULL, timeout=10)
    for _ in range(10):
        python("import time; time.sleep(2)").wait()

def reward(completions, trainer_state):
    if trainer_state.global_step == 2 and (HERE / "armed").exists():
        globals()[(HERE / "armed").read_text()]()
    return [len(text) for text in completions]
"""


@pytest.fixture
def running_code(config, on_prompts, start, tmp_path):
    """Starts a run whose reward calls that function of REWARD in step 3."""

    def started(how, *overrides):
        (tmp_path / "armed").write_text(how)
        run = start(*overrides)
        run.until(lambda: run.process.poll() is not None or children())
        assert children(), run.stderr
        (tmp_path / "armed").unlink()
        return run

    def children():
        file = tmp_path / "pids"
        pids = map(int, file.read_text().split() if file.exists() else ())
        return list(filter(is_alive, (psutil.Process(pid) for pid in pids if psutil.pid_exists(pid))))

    (tmp_path / "runs_code.py").write_text(REWARD)
    config |= on_prompts | {"data": {"train": on_prompts["data"]["train"]}}
    config["objective"]["rewards"] = [{"function": f"{tmp_path}/runs_code.py:reward"}]
    started.children = children
    yield started
    for child in children():
        child.kill()


@pytest.mark.slow
@pytest.mark.drill("O4")
def test_a_subprocess_that_spins_is_a_stall_and_is_ended(config, running_code):
    run = running_code("spin", "watchdog.stall_seconds=4")
    assert run.status(60) == 3, run.stderr
    found = summary(config["output"])["diagnosis"]
    assert (found["code"], found["rank"]) == ("stalled", 0)
    assert "in rewards after step 2" in found["message"]
    assert "runs_code.py" in found["at"] and found["at"].endswith(" in reward")
    assert "timeout" in found["help"]
    assert not running_code.children()


@pytest.mark.slow
@pytest.mark.drill("O4")
def test_sigterm_cuts_a_reward_short_and_saves_the_steps_before(config, running_code, tmp_path):
    run = running_code("spin")
    run.process.terminate()
    assert run.status(30) == 143, run.stderr
    assert not running_code.children()
    assert Path(config["output"], "checkpoints/step-2").exists()
    train(config)
    assert_same_run(config["output"], train(config, f"output={tmp_path / 'unbroken'}").output)


@pytest.mark.drill("O4")
@pytest.mark.slow
def test_every_rank_saves_when_the_reward_of_one_is_cut_short(config, running_code, tmp_path):
    config["optimizer"] = {"name": "sgd", "lr": 0.02}
    run = running_code("spin_in_a_thread", "parallel={engine: fsdp, processes: 2}")
    run.process.terminate()
    assert run.status(30) == 143, run.stderr
    assert not running_code.children()
    assert Path(config["output"], "checkpoints/step-2/state-1.safetensors").exists()
    train(config)
    assert_like_run(config["output"], train(config, f"output={tmp_path / 'unbroken'}").output, 1e-3, least=1e-2)


@pytest.mark.drill("O4")
@pytest.mark.slow
def test_sigterm_ends_a_reward_that_ignores_it(config, running_code):
    run = running_code("ignore_signals")
    run.process.terminate()
    assert run.status(40) == 143, run.stderr
    assert "a reward function does not return" in run.stderr
    assert (summary(config["output"])["status"], summary(config["output"])["step"]) == ("interrupted", 2)
    assert not running_code.children()


@pytest.mark.drill("O4")
@pytest.mark.slow
def test_a_slow_reward_raises_no_alarm_and_its_daemon_ends_with_the_run(running_code):
    run = running_code("time_out_again_and_again", "watchdog.stall_seconds=4")
    assert run.status() == 0, run.stderr
    assert not running_code.children()


@pytest.mark.drill("O4")
@pytest.mark.slow
def test_a_subprocess_in_its_own_session_does_not_outlive_a_killed_supervisor(running_code, tmp_path):
    run = running_code("spin")
    rank = next(child for child in psutil.Process(run.process.pid).children() if child.children())
    run.until(Path(rank.cmdline()[-3], "descendants").exists, 10)
    run.process.kill()
    assert run.status(10) == -signal.SIGKILL
    run.until(lambda: not running_code.children(), 10)


PHASES = "imports rendezvous tokenizing loading compiling forward backward update evaluation generation rewards scoring"


@pytest.mark.parametrize("phase", [*PHASES.split(), "saving", "exporting"])
def test_no_sign_of_work_excuses_a_phase_for_good(phase):
    rank = RankStatus(0, "host", 1, phase=phase, answers=64)
    for sign in ("moved_bytes", "grew", "has_busy_child"):
        assert is_progress(ProcessActivity(**{sign: True}), rank, 5, 100)
    assert not is_progress(ProcessActivity(has_busy_child=True), rank, 1801, 100)
    assert not is_progress(ProcessActivity(True, False, True, True), rank, 24 * 3600, 100)


def test_a_reward_that_gets_results_has_the_limit_for_each_answer_unless_they_only_pile_up():
    rank = RankStatus(0, "host", 1, phase="rewards", answers=64)
    assert is_progress(ProcessActivity(got_result=True), rank, 6300, 100)
    assert not is_progress(ProcessActivity(got_result=True), rank, 6500, 100)
    assert not is_progress(ProcessActivity(True, True, True, True), rank, 20, 100)


def test_reading_from_a_subprocess_that_prints_in_a_loop_soon_stops_counting():
    activity = ActivityMonitor(psutil.Process())
    activity.read(1, False, 0, 0, answers=2)
    activity.read(1, True, 0, 0, answers=2)
    loop = "import time\nwhile True: print(flush=True); time.sleep(0.01)"
    with subprocess.Popen([sys.executable, "-c", loop], stdout=subprocess.PIPE) as child:
        try:
            results = []
            for _ in range(3 * READINGS_PER_ANSWER):
                child.stdout.readline()
                results.append(activity.read(1, False, 0, 0, answers=2).got_result)
        finally:
            child.kill()
    assert results == [True] * 2 * READINGS_PER_ANSWER + [False] * READINGS_PER_ANSWER
    assert activity.read(1, False, 0, 0, answers=2).got_result  # the subprocess has ended
