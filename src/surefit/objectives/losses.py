"""Each loss as a plain function of log-probabilities or scores, with a value for each pair, row or token."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

TIE = 1e-3  # a lead that rounding may explain


def wins(lead: Tensor) -> Tensor:
    """1 where the preferred answer leads, 0 where it trails, and a half for a tie."""
    return torch.where(lead.abs() <= TIE, 0.5, (lead > 0).float())


def bradley_terry(chosen: Tensor, rejected: Tensor, center_weight: float = 0.0) -> Tensor:
    """The second term holds the scores around 0 (Eisenstein et al., 2023)."""
    return -logsigmoid(chosen - rejected) + center_weight * (chosen + rejected).square()


def squared_error(scores: Tensor, targets: Tensor) -> Tensor:
    return (scores - targets).square()


def dpo(chosen: Tensor, rejected: Tensor, beta: float, smoothing: float = 0.0) -> Tensor:
    """Rafailov et al., 2023. Of each answer's log-ratio of policy to reference, summed over its tokens."""
    return _logistic(beta * (chosen - rejected), smoothing)


def ipo(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """Azar et al., 2023. Of each answer's log-ratio, averaged over its tokens."""
    return (chosen - rejected - 1 / (2 * beta)).square()


def simpo(chosen: Tensor, rejected: Tensor, beta: float, margin: float, smoothing: float = 0.0) -> Tensor:
    """Meng et al., 2024. Of each answer's log-probability, averaged over its tokens."""
    return _logistic(beta * (chosen - rejected) - margin, smoothing)


def odds_ratio(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """What ORPO adds to the SFT loss (Hong et al., 2024). Of each answer's mean log-probability."""

    def log_odds(log_prob: Tensor) -> Tensor:
        return log_prob - (-log_prob.clamp_max(-1e-7).expm1()).log()

    return -beta * logsigmoid(log_odds(chosen) - log_odds(rejected))


def kto(log_ratios: Tensor, desirable: Tensor, baseline: float, beta: float, weights: tuple[float, float]) -> Tensor:
    """Ethayarajh et al., 2024. `weights` are those of desirable and of undesirable rows."""
    gain = beta * (log_ratios - baseline)
    return torch.where(desirable, weights[0] * torch.sigmoid(-gain), weights[1] * torch.sigmoid(gain))


def clipped_policy(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Schulman et al., 2017. Also whether the clip took each token's gradient."""
    ratio = log_ratio.exp()
    free, held = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(free, held), held > free


def clipped_value(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    held = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns).square(), (held - returns).square()) / 2


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Of the policy from the reference, at a token that the policy drew: unbiased, and never negative."""
    return (reference - log_probs).expm1() - (reference - log_probs)


def _logistic(logit: Tensor, smoothing: float) -> Tensor:
    return -(1 - smoothing) * logsigmoid(logit) - smoothing * logsigmoid(-logit)
