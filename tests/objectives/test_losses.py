"""Each loss against values worked by hand."""

from math import exp, log, sqrt

import pytest
import torch

from surefit.config import GRPOConfig
from surefit.models.language_model import Scores
from surefit.objectives import dpo, reward_model
from surefit.objectives.rl import losses
from surefit.objectives.rl.advantages import gae, group_advantages, whiten
from surefit.objectives.rl.grpo import grpo_losses
from surefit.objectives.rl.ppo import adaptive_kl_weight


def t(*values):
    return torch.tensor(values, dtype=torch.float64)


def near(found, *expected):
    return found.tolist() == pytest.approx(list(expected), abs=1e-9)


def test_bradley_terry():
    # A lead of ln 3 is a chance of 3 in 4.
    assert near(reward_model.bradley_terry_loss(t(0, log(3), 0), t(0, 0, log(3))), log(2), log(4 / 3), log(4))
    assert near(reward_model.bradley_terry_loss(t(1.5), t(1.5), center_weight=0.1), log(2) + 0.9)


def test_squared_error():
    assert near(reward_model.squared_error(t(1, -1), t(3, -1.5)), 4, 0.25)


def test_dpo():
    chosen, rejected = t(7, 10 * log(6)), t(7, 10 * log(2))
    assert near(dpo.dpo_loss(chosen, rejected, 0.1), log(2), log(4 / 3))
    assert near(dpo.dpo_loss(chosen, rejected, 0.1, smoothing=0.2), log(2), 0.8 * log(4 / 3) + 0.2 * log(4))


def test_ipo():
    assert near(dpo.ipo_loss(t(0, 6, 1), t(0, 1, -1), 0.1), 25, 0, 9)


def test_simpo():
    assert near(dpo.simpo_loss(t(-1, -1), t(-1.25, -1.25 - log(3) / 2), 2.0, 0.5), log(2), log(4 / 3))


def test_orpo():
    # Odds of 3 against odds of 1/3: a ratio of 9, or a chance of 9 in 10.
    assert near(dpo.odds_ratio_loss(t(log(0.75)), t(log(0.25)), 0.1), 0.1 * log(10 / 9))
    assert dpo.odds_ratio_loss(t(0), t(0), 0.1).isfinite()  # answers that are certain


def test_kto():
    ratios, desirable = t(2, 2 + 10 * log(3), 2 + 10 * log(3)), torch.tensor([True, True, False])
    assert near(dpo.kto_loss(ratios, desirable, 2.0, 0.1, (1.0, 2.0)), 0.5, 0.25, 2 * 0.75)


def test_a_tie_counts_half():
    assert near(reward_model.wins(t(0.5, 0, -0.5)), 1, 0.5, 0)


def test_the_clipped_policy_loss():
    log_ratio = t(1.5, 1.5, 0.5, 0.5, 1.1).log().requires_grad_()
    each, clipped = losses.clipped_policy_loss(log_ratio, t(2, -2, 2, -2, 2), low=0.2, high=0.3)
    each.sum().backward()
    assert near(each, -2.6, 3, -1, 1.6, -2.2)
    assert clipped.tolist() == [True, False, False, True, False]
    assert near(log_ratio.grad, 0, 3, -1, 0, -2.2)


def test_the_clipped_value_loss():
    assert near(losses.clipped_value_loss(t(1, 1, 0.1), t(0, 0, 0), t(1, -1, 1), 0.2), 0.32, 2, 0.405)


def test_the_kl_estimate_has_the_kl_as_its_mean():
    policy, reference = t(0.5, 0.5), t(0.25, 0.75)
    each = losses.kl_estimate(policy.log(), reference.log())
    assert near(each, log(2) - 0.5, 0.5 - log(1.5))
    assert float(policy @ each) == pytest.approx(0.5 * log(2) + 0.5 * log(2 / 3))


def test_gae():
    # The errors are 0 + 0.9 * 2 - 1, then 1 + 0.9 * 3 - 2, then 5 - 3; each step back takes 0.9 * 0.5.
    assert near(gae(t(0, 1, 5), t(1, 2, 3), gamma=0.9, lam=0.5), 0.8 + 0.45 * 2.6, 1.7 + 0.45 * 2, 2)


def test_whitening_is_over_all_answers():
    assert torch.cat(whiten([t(1), t(3, 5)])).tolist() == pytest.approx([-1, 0, 1])


@pytest.mark.parametrize(
    ("normalize", "spreads"), [("group", (1.0001, 1)), ("batch", (sqrt(3.1) + 1e-4, 1)), ("none", (1, 1))]
)
def test_group_relative_advantages(normalize, spreads):
    varied, flat = group_advantages([t(1, 2, 3), t(5, 5, 5)], normalize)
    assert near(varied * spreads[0], -1, 0, 1)
    assert near(flat * spreads[1], 0, 0, 0)


def test_grpo():
    """Two answers, of two tokens and of one. The first's ratios are 2 and 1/2, and so 1 as a whole."""
    now, old, advantages = t(0.5, 0.25, 0.5).log(), t(0.25, 0.5, 0.5).log(), t(1, 1, -3)

    def each(**keys):
        config = GRPOConfig(**{"rewards": [{"function": "format"}], "kl_weight": 0, "passes": 2} | keys)
        return grpo_losses(config, Scores(now, t(1, 2, 3)), old, now + 1, advantages, [2, 1])[0]

    assert near(each(), -1.2, -0.5, 3)
    assert near(each(clip_high=0.5), -1.5, -0.5, 3)
    assert near(each(ratio="answer"), -1, -1, 3)
    assert near(each(average="answers"), -0.6, -0.25, 3)
    assert near(each(entropy_weight=0.1), -1.3, -0.7, 2.7)
    assert near(each(kl_weight=0.1) - each(), *(0.1 * (exp(1) - 2) * ratio for ratio in (2, 0.5, 1)))


def test_the_kl_controller():
    adapted = [adaptive_kl_weight(0.1, kl, target=6, answers=500, horizon=1000) for kl in (0, 6, 6.6, 60)]
    assert adapted == pytest.approx([0.09, 0.1, 0.105, 0.11])
