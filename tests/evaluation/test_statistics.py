import numpy as np
import pytest

from surefit.evaluation.ranking import rank
from surefit.evaluation.statistics import paired_difference


def rows(values):
    return [(float(value), 1.0) for value in values]


def test_the_interval_is_students():
    """These are Student's own data on two sleeping drugs, for which R's t.test gives 0.700 to 2.460."""
    before = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    after = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    assert paired_difference(rows(before), rows(after)).interval == pytest.approx((0.700, 2.460), abs=1e-3)


@pytest.mark.parametrize("count", [5, 20, 200])
@pytest.mark.parametrize("kind", ["right or wrong", "loss"])
def test_the_interval_holds_the_true_change_nineteen_times_in_twenty(count, kind):
    rng, held = np.random.default_rng(0), 0
    for _ in range(400):
        if kind == "loss":
            tokens, level = rng.integers(1, 50, count), rng.normal(3, 1, count)
            sides = [list(zip(tokens * (level + rng.normal(d, 0.3, count)), tokens, strict=True)) for d in (0, 10)]
        else:
            sides = [rows(100 * (rng.random(count) < share)) for share in (0.6, 0.7)]
        low, high = paired_difference(*sides).interval
        held += low <= 10 <= high
    assert held / 400 > (0.92 if count > 5 else 0.88)


def test_a_few_rows_that_all_went_one_way_prove_nothing():
    verdicts = [paired_difference(rows([0] * n), rows([100] * n)).verdict("accuracy") for n in (3, 4, 8)]
    assert verdicts == ["not-shown", "not-shown", "better"]


@pytest.mark.parametrize(("factor", "verdict"), [(0.999, "not-shown"), (0.9, "better"), (1.1, "worse")])
def test_a_loss_must_change_by_enough_to_matter(factor, verdict):
    losses = np.linspace(1, 3, 50)
    assert paired_difference(rows(losses), rows(losses * factor)).verdict("loss") == verdict


def result(wrong, first_key=0):
    return {"by_row": {"accuracy": {str(first_key + n): (100 * (n not in wrong), 1) for n in range(100)}}}


def test_a_ranking_tells_noise_from_a_difference():
    ranking = rank({"poor": result(range(40)), "near": result(range(3, 14)), "best": result(range(10))})
    assert [(each.name, each.value, each.is_noise) for each in ranking.ranks] == [
        ("best", 90, True),
        ("near", 89, True),
        ("poor", 60, False),
    ]


def test_runs_on_different_rows_are_not_paired():
    same, apart = (rank({"a": result(range(30)), "b": result(range(38), first)}) for first in (0, 100))
    assert (same.ranks[1].is_noise, apart.ranks[1].is_noise, "different rows" in apart.basis) == (False, True, True)
