"""Where every rank holds the whole model, the copies must stay one model."""

from collections.abc import Mapping

import torch
from torch import Tensor

from surefit.ranks.world import World


def require_equal_copies(world: World, weights: Mapping[str, Tensor]) -> None:
    """Up to rounding, since unlike processors may round the same update differently."""
    norms = torch.stack([torch.linalg.vector_norm(tensor.detach(), dtype=torch.float32) for tensor in weights.values()])
    first = torch.tensor(world.gather("comparing the ranks' weights", norms.tolist())[0])
    shown = torch.where(torch.isclose(norms.cpu(), first, rtol=1e-5, atol=0), first, norms.cpu()).tolist()
    facts = {f"the norm of {name}": norm for name, norm in zip(weights, shown, strict=True)}
    world.require_same("their weights", facts, "the earlier checkpoints are intact; please report this with the config")
