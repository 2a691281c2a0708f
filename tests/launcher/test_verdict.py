"""Tests the verdicts that would take minutes, or many machines, to provoke."""

import pytest

from surefit.core.diagnoses import Diagnosis
from surefit.core.liveness import Liveness
from surefit.launcher.rank_status import RankStatus
from surefit.launcher.verdict import diagnose_failure, diagnose_stall
from surefit.launcher.watchdog import GRACE_SECONDS
from surefit.training.result import RunResult


def rank(number, entered=5, waiting_for="gloo:all_reduce", **more):
    return RankStatus(number, "host", 1, phase="backward", collectives=entered, waiting_for=waiting_for, **more)


def failed(code):
    return RunResult("stopped", diagnosis=Diagnosis(code, "it failed").fields())


@pytest.mark.parametrize(
    ("ranks", "code", "at_fault"),
    [
        ([rank(0), rank(1, 4, ""), rank(2)], "stalled", 1),
        ([rank(0, 5, ""), rank(1), rank(2, 3, "", stack=["elsewhere"])], "stalled", 2),
        ([rank(0), rank(1, 4, ""), rank(2, condition="frozen")], "stalled", 2),
        ([rank(n, 5, "") for n in range(3)], "stalled", None),
        ([rank(0), rank(1), rank(2)], "link-lost", None),
        ([rank(0), rank(1, 6, "the next step"), rank(2)], "link-lost", None),
        ([rank(0), rank(1, 5, "the next step"), rank(2)], "ranks-disagree", None),
        ([rank(0, 0, "the rendezvous at a:1"), rank(1, 0, "the rendezvous at a:1")], "no-rendezvous", 2),
    ],
)
def test_who_is_at_fault_in_a_stall(ranks, code, at_fault):
    found = diagnose_stall(ranks, 3, 10, "a:1").diagnosis
    assert (found["code"], found["rank"]) == (code, at_fault)


@pytest.mark.parametrize(
    ("ranks", "code", "at_fault"),
    [
        ([rank(0, result=failed("link-lost")), rank(1, condition="exited", exit_code=-11)], "rank-lost", 1),
        ([rank(0, result=failed("link-lost")), rank(1, result=failed("out-of-memory"))], "out-of-memory", 1),
        ([rank(0, result=failed("bad-row")), rank(1, result=failed("bad-row"))], "bad-row", None),
        ([rank(0), rank(1, result=failed("data-not-found"))], "data-not-found", 1),
        ([rank(0, result=RunResult("interrupted", signal=15)), rank(1, condition="gone")], "rank-lost", 1),
    ],
)
def test_the_cause_comes_before_its_effects(ranks, code, at_fault):
    found = diagnose_failure(ranks, 2, 0).diagnosis
    assert (found["code"], found["rank"]) == (code, at_fault)


@pytest.mark.parametrize("usual", [0.01, 5, 12.4, 13, 600])
def test_auto_reports_within_two_minutes_or_ten_steps_whatever_the_first_step_took(usual):
    liveness = Liveness()
    liveness.begun = True
    liveness.enter("forward")
    assert liveness.stall_limit() >= 300
    for step, seconds in enumerate([1000, usual, usual], 1):
        liveness.stepped(step, seconds)
    assert 5 * usual < liveness.stall_limit() < max(120, 10 * usual) - 10 * GRACE_SECONDS


def test_a_stalled_reward_is_placed_in_the_users_function():
    calls = [f"surefit/objectives/rl/rewards/functions.py:{line} in call" for line in (1, 2)]
    stack = [*calls, "mine.py:3 in reward", "subprocess.py:4 in wait"]
    found = diagnose_stall([rank(0, 0, "", stack=stack, answers=8)], 1, 10, "a:1").diagnosis
    assert found["at"] == "mine.py:3 in reward"
