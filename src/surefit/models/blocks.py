"""A model's repeated layers: the units in which it is sharded, and in which its progress is counted."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from surefit.core.liveness import liveness


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists of modules, unless they share a weight with something else."""
    uses = Counter(parameter for layer in network.modules() for parameter in layer.parameters(recurse=False))
    found = Counter(_listed(network))

    def stands_alone(block: nn.Module) -> bool:
        own = Counter(parameter for layer in block.modules() for parameter in layer.parameters(recurse=False))
        return bool(own) and all(uses[parameter] == count for parameter, count in own.items())

    holders = Counter(parameter for block in found for parameter in block.parameters())
    return [block for block in found if stands_alone(block) and all(holders[p] == 1 for p in block.parameters())]


def _listed(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _listed(child)


def outside_blocks(network: nn.Module) -> list[nn.Parameter]:
    """Embeddings, the output layer, a soft prompt and the like."""
    inside = {parameter for block in blocks_of(network) for parameter in block.parameters()}
    return [parameter for parameter in network.parameters() if parameter not in inside]


def count_progress(network: nn.Module) -> None:
    for block in blocks_of(network):
        block.register_forward_hook(_passed)


def _passed(block: nn.Module, inputs: Any, outputs: Any) -> None:
    liveness.tick()
    hidden = outputs[0] if isinstance(outputs, tuple) else outputs
    if isinstance(hidden, Tensor) and hidden.requires_grad:
        hidden.register_hook(lambda _: liveness.tick())
