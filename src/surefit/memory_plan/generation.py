"""Whether sampling has room for its copy of the weights: all of a sharded model, or the layers that are merged."""

from dataclasses import replace
from typing import NamedTuple

from surefit.config import Config, LoraAdapter
from surefit.distributed.engines.specs import engine_spec
from surefit.memory_plan.activations import decoding_bytes
from surefit.memory_plan.auto import AIM
from surefit.memory_plan.footprint import QUANTIZED_BYTES, Footprint, Machine, Workload
from surefit.memory_plan.shapes import ModelShapes

LEAST_CACHE_SHARE = 0.25  # smaller batches would cost more than the copy saves


class SamplingPlan(NamedTuple):
    footprint: Footprint  # with the copy, if it fits
    fits_replica: bool = True
    cache_share: float = 1.0  # of the activations' memory, which the cache has to itself unless the copy needs some


def plan_sampling(
    shapes: ModelShapes, config: Config, load: Workload, machine: Machine, memory: Footprint
) -> SamplingPlan:
    """The copy takes spare memory first, and then some of the cache's. It never makes a layout go past the aim."""
    if not (size := replica_bytes(shapes, config)):
        return SamplingPlan(memory)
    spare = min(size, max(0, int(AIM * machine.device_memory) - sum(memory.device.values())))
    activations = memory.device["activations"]
    one_group = config.objective.answers_per_prompt * load.longest * decoding_bytes(shapes, config)
    left = activations - (size - spare)
    if spare < size and left < max(one_group, LEAST_CACHE_SHARE * activations):
        return SamplingPlan(memory, fits_replica=False)
    device = memory.device | {"working": memory.device["working"] + spare}
    return SamplingPlan(replace(memory, device=device), cache_share=left / activations)


def replica_bytes(shapes: ModelShapes, config: Config) -> int:
    if not config.objective.new_tokens:
        return 0
    adapter, size = config.adapter, 4 if config.train.precision == "fp32" else 2
    quantized = QUANTIZED_BYTES.get(shapes.architecture.stored_quantization or config.model.quantize)
    if engine_spec(config.parallel).shards_weights:
        return round(sum(w.size * (quantized if quantized and w.kind == "linear" else size) for w in shapes.weights))
    if config.train.device != "cuda" or quantized or not isinstance(adapter, LoraAdapter) or adapter.dora:
        return 0
    sizes = [weight.size for weight in shapes.adapted(adapter) if weight.kind == "linear"]
    return size * sum(sizes) + 8 * max(sizes, default=0)  # one at a time is summed and rounded in 32 bits
