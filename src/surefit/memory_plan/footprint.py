"""One rank's peak memory under a layout, by part. docs/memory.md has the method and how well it holds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from surefit.config import Config
from surefit.data.corpus import Corpus
from surefit.distributed.engines.specs import engine_spec
from surefit.distributed.optim.chunked import PIECE_ELEMENTS
from surefit.distributed.parallel_dims import ParallelDims
from surefit.memory_plan.activations import activation_bytes, decoding_bytes, logit_bytes
from surefit.memory_plan.shapes import ModelShapes, Weight
from surefit.models.architecture import Architecture
from surefit.models.inputs import inputs_for

QUANTIZED_BYTES = {"nf4": 0.52, "fp4": 0.52, "int8": 1.0}
LIBRARIES_ON_HOST = {"cpu": 0.5e9, "mps": 0.5e9, "cuda": 2.5e9}
EXTRA_ON_HOST = 0.1e9  # an engine's own library
CUDA_CONTEXT = 1.0e9
NCCL_BUFFERS = 0.6e9
# What an allocator cannot reuse between tensors, as a share of the activations. Ranks on a CPU give it all back.
HOLES = {"cpu": 0.3, "mps": 0.2, "cuda": 0.15}


class Machine(NamedTuple):
    ranks: int  # of the whole run
    local_ranks: int
    device_memory: int  # what one rank can count on
    host_memory: int


class Workload(NamedTuple):
    """In tokens, with any soft prompt."""

    longest: int
    step: int  # the largest

    @classmethod
    def of(cls, config: Config, architecture: Architecture, corpus: Corpus) -> "Workload":
        extent, objective = corpus.steps.extent(), config.objective
        examples = config.train.batch_size or -(-extent.step_tokens // extent.longest.tokens)
        longest = inputs_for(architecture, config.adapter).cost(extent.longest) + objective.new_tokens
        added = longest - extent.longest.tokens
        return cls(longest, objective.answers_per_prompt * (extent.step_tokens + examples * added))

    def share(self, config: Config, ranks: int) -> int:
        """The most that one rank gets of a step."""
        by_count = self.longest * math.ceil(
            (config.train.batch_size or self.step) * config.objective.answers_per_prompt / ranks
        )
        return max(self.longest, min(self.step, self.step // ranks + self.longest, by_count))

    def micro_batch(self, config: Config, ranks: int) -> int:
        """The largest: an example that is over the budget goes alone."""
        assert isinstance(config.train.micro_batch_tokens, int)
        return max(self.longest, min(config.train.micro_batch_tokens, self.share(config, ranks)))


@dataclass(frozen=True)
class Footprint:
    device: dict[str, int]  # of one rank
    host: dict[str, int]  # of one machine; empty where the device is the host

    def utilization(self, machine: Machine) -> float:
        """The share that it takes of whichever memory is the fuller."""
        return max(sum(self.device.values()) / machine.device_memory, sum(self.host.values()) / machine.host_memory)


def footprint(shapes: ModelShapes, config: Config, load: Workload, machine: Machine, sliced: bool = True) -> Footprint:
    """For a config in which every `auto` of `train` and `parallel` is resolved."""
    kind, parallel = config.train.device, config.parallel
    tokens = load.micro_batch(config, machine.ranks)
    state, offloaded = _state(shapes, config, machine.ranks)
    _add_further_models(state, offloaded, shapes, config, machine.ranks)
    holes = 0 if kind == "cpu" and machine.ranks > 1 else HOLES[kind]
    activations = activation_bytes(shapes, config, tokens, load.longest, holes)
    if engine_spec(parallel).frees_gradients and tokens >= load.share(config, machine.ranks):
        activations -= 0.7 * min(activations, state["gradients"])  # in a step of one micro-batch, these replace those
    answers, new_tokens = config.objective.answers_per_prompt, config.objective.new_tokens
    if new_tokens:  # the answers to one prompt are sampled together, whatever the budget
        activations = max(activations, answers * load.longest * decoding_bytes(shapes, config))
    working = logit_bytes(shapes, config, tokens, sliced) + _working(shapes, config, activations)
    device = state | {"activations": activations, "working": working}
    libraries = LIBRARIES_ON_HOST[kind] + EXTRA_ON_HOST * bool(engine_spec(parallel).extra)
    if kind == "cuda":
        # A rank's part of a checkpoint passes through the host whole.
        saving = _held_size(config) * _count(shapes.trained(config.adapter)) + _optimizer_bytes(shapes, config)
        host = {"libraries": libraries * machine.local_ranks}
        host["offloaded"] = sum(offloaded.values()) * machine.local_ranks
        host["saving"] = (
            0
            if offloaded
            else saving * (machine.local_ranks / machine.ranks if engine_spec(parallel).zero_stage else 1)
        )
        runtime = CUDA_CONTEXT + NCCL_BUFFERS * (machine.ranks > 1)
        return Footprint(_whole(device | {"runtime": runtime}), _whole(host))
    for name, size in offloaded.items():
        device[name] += size
    # In loading, the weights' files are mapped beside the weights that are made from them.
    stored = (
        shapes.parameters
        * getattr(shapes.architecture.stored_dtype, "itemsize", 4)
        * (not engine_spec(parallel).shards_weights)
    )
    device["working"] += max(0, stored + device["weights"] - sum(device.values()))
    return Footprint(_whole(device | {"runtime": libraries}), {})


def _state(shapes: ModelShapes, config: Config, ranks: int) -> tuple[dict[str, float], dict[str, float]]:
    """Weights, gradients and optimizer state: what stays on the device, and what is offloaded."""
    parallel, stage, half = config.parallel, engine_spec(config.parallel).zero_stage, config.train.precision != "fp32"
    part, trained = 1 / ParallelDims.of(parallel, ranks).shard, _count(shapes.trained(config.adapter))
    own = _trained_size(config)
    if config.adapter:
        weights = sum(weight.size * _frozen_size(weight, shapes, config) for weight in shapes.weights) + 4 * trained
    else:
        weights = own * shapes.parameters
    state = {
        "weights": weights * (part if stage == 3 else 1),
        "gradients": trained * (own if stage < 2 else 4 * part),
        "optimizer": _optimizer_bytes(shapes, config) * (part if stage else 1),
    }
    if engine_spec(parallel).has_master_weights:  # those, and the gradient of a rank's part as one tensor in fp32
        state["optimizer"] += 4 * trained * part
        state["gradients"] += 4 * trained * part * (stage < 3)
    moved = {"none": [], "optimizer": ["optimizer"] + ["gradients"] * (stage > 1), "all": list(state)}[parallel.offload]
    offloaded = {name: state[name] for name in moved}
    state |= dict.fromkeys(moved, 0.0)
    if half and own == 4 and stage < 3:
        state["weights"] += 2 * trained  # autocast's copies
    return state, offloaded


def _add_further_models(
    state: dict[str, float], offloaded: dict[str, float], shapes: ModelShapes, config: Config, ranks: int
) -> None:
    """The reference's copy of the trained weights, the reward models, and a critic."""
    parallel = config.parallel
    reference: float = _trained_size(config) * _count(shapes.trained(config.adapter)) * config.objective.uses_reference
    rewards = sum(
        weight.size * _frozen_size(weight, model, config.with_values(model=own.model))
        for model, own in shapes.rewards
        for weight in model.weights
    )
    if engine_spec(parallel).shards_weights:
        reference, rewards = reference / ParallelDims.of(parallel, ranks).shard, rewards / ranks
    (offloaded if parallel.offload == "all" else state)["weights"] += reference + rewards
    if shapes.critic:
        model, own = shapes.critic
        for total, more in zip(
            (state, offloaded),
            _state(model, config.with_values(model=own.model, adapter=own.adapter), ranks),
            strict=True,
        ):
            total |= {name: total[name] + size for name, size in more.items()}


def cached_tokens(shapes: ModelShapes, config: Config, load: Workload) -> float:
    """How many tokens can be sampled in the memory that one takes in training."""
    tokens = int(config.train.micro_batch_tokens)
    return max(1.0, activation_bytes(shapes, config, tokens, load.longest) / tokens / decoding_bytes(shapes, config))


def _trained_size(config: Config) -> int:
    return (
        2
        if engine_spec(config.parallel).has_master_weights and not config.adapter and config.train.precision == "bf16"
        else _held_size(config)
    )


def _held_size(config: Config) -> int:
    """Return the bytes of a number in the weights that the optimizer steps, and in its moments."""
    return 2 if config.trains_in_bf16 else 4


def _working(shapes: ModelShapes, config: Config, activations: float) -> float:
    """What comes and goes within a micro-batch."""
    size, table = 4 if config.train.precision == "fp32" else 2, shapes.setting("vocab_size") * shapes.width
    trained = shapes.trained(config.adapter)
    # A dense gradient for the output layer, and one for the embeddings, which comes once the activations are gone.
    dense = 4 * table * any(math.prod(shape) >= table for shape in trained)
    working = dense + max(0, dense - activations / 2)
    largest = max(map(math.prod, trained), default=0)
    # To update weights in bf16, they and their gradients and moments are widened to fp32, beside the rounding noise.
    if config.optimizer.name == "adafactor":
        working = max(working, (5 if config.trains_in_bf16 else 3) * 4 * largest)
    elif config.trains_in_bf16:
        working = max(working, 5 * 4 * min(largest, PIECE_ELEMENTS))
    if config.model.quantize != "none":
        working += 2 * size * max((weight.size for weight in shapes.weights if weight.kind == "linear"), default=0)
    if engine_spec(config.parallel).shards_weights:
        block = max((sum(weight.size for weight in block) for block in shapes.blocks), default=0)
        outside = sum(weight.size for weight in shapes.weights if weight.block is None)
        # Gathered, with the next block ahead and a buffer to gather in; and in full, their gradients on the way out.
        working += (outside + 3 * block) * size + (0 if config.adapter else 4 * 3 * block)
    options, in_flight = config.parallel.zero_options, _count(trained)
    if config.train.device == "cuda":  # there DeepSpeed's buckets take all their room, used or not
        in_flight = options.get("reduce_bucket_size", 0)
    working += 4 * min(options.get("reduce_bucket_size", 0), in_flight)
    if engine_spec(config.parallel).shards_weights and options.get("stage3_max_reuse_distance"):
        working += size * min(options.get("stage3_max_live_parameters", 0), shapes.parameters)
    return working


def _frozen_size(weight: Weight, shapes: ModelShapes, config: Config) -> float:
    quantization = shapes.architecture.stored_quantization or config.model.quantize
    if weight.kind == "linear" and quantization in QUANTIZED_BYTES:
        return QUANTIZED_BYTES[quantization]
    return 4 if config.train.precision == "fp32" else 2


def _optimizer_bytes(shapes: ModelShapes, config: Config) -> float:
    optimizer, trained = config.optimizer, shapes.trained(config.adapter)
    if optimizer.name == "adafactor":
        return 4 * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in trained)
    size = 4 if optimizer.paged else _held_size(config)
    each = {"adamw": 2 * size, "adamw_8bit": 2.03, "sgd": size * bool(optimizer.momentum)}
    return _count(trained) * each[optimizer.name]


def _count(shapes: list[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def _whole(parts: dict[str, float]) -> dict[str, int]:
    return {name: round(size) for name, size in parts.items()}
