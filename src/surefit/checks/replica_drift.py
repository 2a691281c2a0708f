"""Checks that the ranks' copies of a replicated weight stay equal."""

import torch
from torch import Tensor

from surefit.core.diagnoses import Diagnosis
from surefit.distributed.engine import Engine

VALUES_COMPARED = 4  # A tensor's norm alone would hardly show a change in a random direction.


def check_drift(engine: Engine, step: int) -> list[Diagnosis]:
    """Compare the copies with a tolerance, since different processors may round the same update differently."""
    for learner in engine.learners.values():
        weights, first = learner.replicated_weights()
        if not weights:
            continue
        local = torch.stack([_fingerprint(tensor.detach()) for tensor in weights.values()]).tolist()
        firsts, fingerprints = zip(*engine.world.gather("comparing the ranks' weights", (first, local)), strict=True)
        table = torch.tensor(fingerprints)  # [ranks, tensors, 1 + VALUES_COMPARED]
        differs = ~torch.isclose(table, table[list(firsts)], rtol=1e-5, atol=1e-7, equal_nan=True)
        if differs.any():
            tensor, rank, entry = differs.transpose(0, 1).nonzero()[0].tolist()
            other, name = firsts[rank], list(weights)[tensor]
            outliers = sum(firsts[n] == other for n in differs[:, tensor].any(1).nonzero()[:, 0])
            culprit = other if outliers > 1 else rank  # If several differ from the first copy, blame the first.
            saw = (
                f"{'a value' if entry else 'the norm'} of {name} is {table[other, tensor, entry]:.8g} on rank {other}, "
                f"and {table[rank, tensor, entry]:.8g} on rank {rank}"
            )
            hint = "run the same command to resume; if that rank is named again, test its device"
            message = f"the ranks' copies of the weights have drifted apart by step {step}"
            return [Diagnosis("replicas-drift", message, at=name, saw=saw, help=hint, rank=culprit)]
    return []


def _fingerprint(tensor: Tensor) -> Tensor:
    flat = tensor.view(-1)
    norm, values = torch.linalg.vector_norm(flat, dtype=torch.float32), flat[:: len(flat) // VALUES_COMPARED + 1]
    return torch.cat([norm[None], values.float(), norm.new_zeros(VALUES_COMPARED - len(values))])
