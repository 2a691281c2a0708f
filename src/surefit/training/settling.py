"""What follows from the hardware that the ranks have, before any weights are loaded."""

from typing import NamedTuple

from surefit.config import Config
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.host import host_memory
from surefit.models.trained import Located
from surefit.planning.choosing import choose_layout
from surefit.planning.memory import Load, Machine
from surefit.planning.shapes import Shapes
from surefit.ranks.world import World
from surefit.training.preparing import Prepared, further_models


class Settled(NamedTuple):
    config: Config  # with the device, the precisions and the engine resolved
    hardware: Hardware
    shapes: Shapes
    load: Load
    machine: Machine  # the least that any rank has
    others: dict[str, Located]


def settle(prepared: Prepared, world: World) -> Settled:
    config, architecture = prepared.config, prepared.architecture
    hardware = choose_hardware(config.train.device, config.train.precision)
    facts = {"train.device": hardware.device.type, "train.precision": hardware.precision}
    world.require_same("what their hardware suits", facts, "set that key to a value that suits them all")
    config = config.with_values(
        train=config.train.with_values(device=hardware.device.type, precision=hardware.precision)
    )
    here = len(world.neighbours)
    own = hardware.memory // (here if hardware.device.type == "cpu" else 1), host_memory() // here
    device, host = map(min, zip(*world.gather("comparing memory", own), strict=True))
    machine, load = Machine(world.size, here, device, host * here), load_of(prepared)
    others = further_models(config)
    shapes = Shapes.of_run(architecture, config, others)
    return Settled(choose_layout(shapes, config, load, machine), hardware, shapes, load, machine, others)


def load_of(prepared: Prepared) -> Load:
    extent, config = prepared.corpus.steps.extent(), prepared.config
    examples = config.train.batch_size or -(-extent.step_tokens // extent.longest.tokens)
    answers, new_tokens = config.objective.sampled
    added = config.virtual_tokens * len(extent.longest.sequences) + new_tokens
    return Load(extent.longest.tokens + added, answers * (extent.step_tokens + examples * added))
