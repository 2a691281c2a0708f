"""These are RL's losses, as plain functions with a value for each token."""

import torch
from torch import Tensor

from surefit.objectives.custom_loss import CustomLoss

POLICY_LOSS_ARGUMENTS = ("log_probs", "old_log_probs", "reference_log_probs", "advantages")


def clipped_policy_loss(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Schulman et al., 2017. It also returns whether the clip took each token's gradient away."""
    ratio = log_ratio.exp()
    unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    return torch.maximum(unclipped, clipped), clipped > unclipped


def custom_policy_loss(loss: CustomLoss, lengths: list[int], *arguments: Tensor) -> tuple[Tensor, Tensor]:
    """Share a user's loss for each answer among its tokens, none of which counts as clipped."""
    sums = loss(**{name: each.split(lengths) for name, each in zip(POLICY_LOSS_ARGUMENTS, arguments, strict=True)})
    each = torch.cat([(total / length).expand(length) for total, length in zip(sums, lengths, strict=True)])
    return each, torch.zeros_like(each)


def clipped_value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = values.clamp(old - clip, old + clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Estimate the policy's KL from the reference at a token that it drew. This is k3: unbiased, and never negative."""
    return (reference - log_probs).expm1() - (reference - log_probs)
