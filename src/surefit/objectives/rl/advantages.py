"""How much better than expected an answer, or a token of it, turned out."""

import torch
from torch import Tensor


def group_advantages(groups: list[Tensor], normalize: str) -> list[Tensor]:
    """Shao et al., 2024: each reward less its group's mean, over the spread of its group or of the batch."""

    def spread(rewards: Tensor) -> float:
        return (float(rewards.std()) if len(rewards) > 1 else 0.0) + 1e-4

    shared = spread(torch.cat(groups)) if normalize == "batch" else 1.0
    return [(group - group.mean()) / (spread(group) if normalize == "group" else shared) for group in groups]


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE (Schulman et al., 2015) along one answer, after whose end nothing is earned."""
    deltas = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages, running = [], 0.0
    for delta in reversed(deltas.tolist()):
        running = delta + gamma * lam * running
        advantages.append(running)
    return values.new_tensor(advantages[::-1])


def whiten(parts: list[Tensor]) -> list[Tensor]:
    """To mean 0 and variance 1 over all their values together."""
    joined = torch.cat(parts)
    if len(joined) == 1:
        return parts
    mean, scale = joined.mean(), (joined.var() + 1e-8).rsqrt()
    return [(part - mean) * scale for part in parts]
