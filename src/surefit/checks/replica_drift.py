"""Where several ranks hold a copy of a weight, the copies must stay one."""

from collections import Counter

import torch
from torch import Tensor

from surefit.core.diagnoses import Diagnosis
from surefit.distributed.engine import Engine

VALUES_COMPARED = 4  # of each tensor, beside its norm, which hardly shows a change in a random direction


def drift(engine: Engine, step: int) -> list[Diagnosis]:
    """Beyond rounding, since unlike processors may round the same update differently."""
    for learner in engine.learners.values():
        weights, first = learner.replicated_weights()
        if not weights:
            continue
        own = torch.stack([_marks(tensor.detach()) for tensor in weights.values()]).tolist()
        firsts, marks = zip(*engine.world.gather("comparing the ranks' weights", (first, own)), strict=True)
        table = torch.tensor(marks)  # [ranks, tensors, marks]
        apart = ~torch.isclose(table, table[list(firsts)], rtol=1e-5, atol=1e-7, equal_nan=True)
        if apart.any():
            tensor, rank, mark = apart.transpose(0, 1).nonzero()[0].tolist()
            other, name = firsts[rank], list(weights)[tensor]
            # If several differ from the first copy, that is the odd one.
            odd = other if Counter(firsts[n] for n in apart[:, tensor].any(1).nonzero()[:, 0])[other] > 1 else rank
            saw = (
                f"{'a value' if mark else 'the norm'} of {name} is {table[other, tensor, mark]:.8g} on rank {other}, "
                f"and {table[rank, tensor, mark]:.8g} on rank {rank}"
            )
            hint = "the same command resumes from the last checkpoint; if that rank is named again, test its device"
            message = f"the ranks' copies of the weights have come apart by step {step}"
            return [Diagnosis("replicas-drift", message, at=name, saw=saw, help=hint, rank=odd)]
    return []


def _marks(tensor: Tensor) -> Tensor:
    flat = tensor.view(-1)
    marks = flat.new_zeros(1 + VALUES_COMPARED, dtype=torch.float32)
    values = flat[:: len(flat) // VALUES_COMPARED + 1]
    marks[0], marks[1 : 1 + len(values)] = torch.linalg.vector_norm(flat, dtype=torch.float32), values
    return marks
