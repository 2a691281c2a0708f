"""Computes advantages, which say how much better than expected an answer or a token turned out."""

import torch
from torch import Tensor


def group_advantages(groups: list[Tensor], normalize: str) -> list[Tensor]:
    """Subtract each group's mean, and divide by the group's or the batch's standard deviation (Shao et al., 2024)."""

    def spread(rewards: Tensor) -> float:
        return (float(rewards.std()) if len(rewards) > 1 else 0.0) + 1e-4

    batch_std = spread(torch.cat(groups)) if normalize == "batch" else 1.0
    return [(group - group.mean()) / (spread(group) if normalize == "group" else batch_std) for group in groups]


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """Return the generalized advantage estimates (Schulman et al., 2015) of one answer. Its final value is 0."""
    deltas = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages, running = [], 0.0
    for delta in reversed(deltas.tolist()):
        running = delta + gamma * lam * running
        advantages.append(running)
    return values.new_tensor(advantages[::-1])


def whiten(parts: list[Tensor]) -> list[Tensor]:
    """Shift and scale the tensors so that all their values together have mean 0 and variance 1."""
    joined = torch.cat(parts)
    if len(joined) == 1:
        return parts
    mean, scale = joined.mean(), (joined.var() + 1e-8).rsqrt()
    return [(part - mean) * scale for part in parts]
