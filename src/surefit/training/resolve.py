"""What follows from the hardware that the ranks have, before any weights are loaded."""

from typing import NamedTuple

from surefit.config import Config
from surefit.core.world import World
from surefit.memory_plan.auto import choose_layout
from surefit.memory_plan.footprint import Machine, Workload
from surefit.memory_plan.shapes import ModelShapes
from surefit.models.hardware import Hardware, choose_hardware
from surefit.models.host_memory import host_memory
from surefit.models.saved_model import ModelSource
from surefit.training.resolve_data import Prepared, further_models


class Settled(NamedTuple):
    config: Config  # with the device, the precisions and the engine resolved
    hardware: Hardware
    shapes: ModelShapes
    load: Workload
    machine: Machine  # the least that any rank has
    others: dict[str, ModelSource]


def settle(prepared: Prepared, world: World) -> Settled:
    config, architecture = prepared.config, prepared.architecture
    hardware = choose_hardware(config.train.device, config.train.precision)
    facts = {"train.device": hardware.device.type, "train.precision": hardware.precision}
    world.require_same("what their hardware suits", facts, "set that key to a value that suits them all")
    config = config.with_values(
        train=config.train.with_values(device=hardware.device.type, precision=hardware.precision)
    )
    here = len(world.local_ranks)
    own = hardware.memory // (here if hardware.device.type == "cpu" else 1), host_memory() // here
    device, host = map(min, zip(*world.gather("comparing memory", own), strict=True))
    machine, load = Machine(world.size, here, device, host * here), workload_of(prepared)
    others = further_models(config)
    shapes = ModelShapes.of_run(architecture, config, others)
    return Settled(choose_layout(shapes, config, load, machine), hardware, shapes, load, machine, others)


def workload_of(prepared: Prepared) -> Workload:
    extent, config = prepared.corpus.steps.extent(), prepared.config
    examples = config.train.batch_size or -(-extent.step_tokens // extent.longest.tokens)
    answers, new_tokens = config.objective.sampled
    added = config.virtual_tokens * len(extent.longest.sequences) + new_tokens
    return Workload(extent.longest.tokens + added, answers * (extent.step_tokens + examples * added))
