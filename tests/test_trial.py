"""The GPU trial's verdicts. `.ci/run` runs the trial itself, on a CPU."""

import pytest

from benchmarks.speed import loss_gap
from benchmarks.trial_cases import judge_learning, judge_plan, judge_tests
from surefit.kernels.dispatch import fallback_message
from surefit.objectives.rl.fast_sampler import CACHE

from running import Heard, prepared, trainer_of

FALLING = [{"loss": 2.0, "grad_norm": 1.0}, {"loss": 1.0, "grad_norm": 1.0}]


def test_a_run_that_has_left_a_tuned_path_off_fails(on_prompts, model):
    run = trainer_of(prepared(on_prompts), healthy := Heard())
    assert judge_learning(FALLING, healthy.notes, True)["status"] == "passed"
    healthy.clear()
    run.objective.rollout_source.fast._turn_off(CACHE, "results differ")
    trainer_of(prepared(on_prompts, f"model.name={model('lfm2')}"), padded := Heard())
    for log in (healthy.notes, padded.notes, fallback_message(["loss"], "it does not build")):
        assert judge_learning(FALLING, log, True)["status"] == "failed", log


@pytest.mark.parametrize(
    "verdict",
    [
        judge_learning(FALLING[::-1], "", True),
        judge_learning([FALLING[0], {"loss": 1.0, "grad_norm": 0.0}], "", True),
        judge_plan({"planned_bytes": 8e9, "rank_bytes": 10e9}),
        judge_tests("== 1 failed, 3 passed in 2s ==", True),
        judge_tests("== 40 skipped in 2s ==", True),
    ],
)
def test_other_faults_fail(verdict):
    assert verdict["status"] == "failed"


def test_a_broken_loss_curve_is_like_no_other():
    assert loss_gap([2.0, 1.01], [2.0, 1.0]) == pytest.approx(0.01)
    assert {loss_gap(broken, [2.0, 1.0]) for broken in ([2.0], [2.0, None], [2.0, float("nan")])} == {float("inf")}
