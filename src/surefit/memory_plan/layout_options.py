"""Every layout that a model could train under on some hardware, with what it takes and how fast it would be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from surefit.config import Config, LoraAdapter
from surefit.distributed.engines.specs import engine_spec, layout_faults
from surefit.memory_plan.auto import choose_weight_precision, fit, obstacle
from surefit.memory_plan.footprint import Footprint, Machine, Workload, footprint
from surefit.memory_plan.generation import plan_sampling
from surefit.memory_plan.shapes import ModelShapes

LAYOUTS = [
    ("single", 3, "none"),
    ("ddp", 3, "none"),
    *[("deepspeed", stage, offload) for stage in (1, 2) for offload in ("none", "optimizer")],
    *[("fsdp", 3, offload) for offload in ("none", "all")],
    *[("deepspeed", 3, offload) for offload in ("none", "optimizer", "all")],
]
# Round figures for a data-centre GPU and its links, a second. They only put the layouts in order.
OPERATIONS = {"fp32": 20e12, "bf16": 150e12, "fp16": 150e12}
DEVICE_BYTES, PEER_BYTES, HOST_BYTES, HOST_UPDATES = 1.5e12, 50e9, 12e9, 1e9
TOKENS_TO_FILL_A_DEVICE = 256


@dataclass(frozen=True)
class Option:
    config: Config
    footprint: Footprint
    utilization: float
    seconds: float  # a step

    @property
    def method(self) -> str:
        adapter, quantize = self.config.adapter, self.config.model.quantize
        return (adapter.type if adapter else "full") + (f"+{quantize}" if quantize != "none" else "")

    def overrides(self) -> dict[str, Any]:
        """What to give `surefit train`."""
        config, parallel = self.config, self.config.parallel
        return {
            "adapter.type": config.adapter and config.adapter.type,
            "model.quantize": config.model.quantize,
            "parallel.engine": parallel.engine,
            "parallel.zero_stage": parallel.zero_stage if parallel.engine == "deepspeed" else None,
            "parallel.offload": parallel.offload,
            "train.precision": config.train.precision,
            "train.weight_precision": None if config.adapter else config.train.weight_precision,
            "optimizer.name": config.optimizer.name,
            "train.recompute": config.train.recompute,
            "train.micro_batch_tokens": config.train.micro_batch_tokens,
        }


def options(shapes: ModelShapes, config: Config, load: Workload, machine: Machine, any_method: bool) -> list[Option]:
    """Fastest first. Keys that `config` sets are held, and the rest are varied."""
    found = []
    for method, parallel in product(_methods(shapes, config, any_method), _layouts(config, machine)):
        laid_out = method.with_values(parallel=parallel)
        if not any(layout_faults(laid_out)) and not obstacle(shapes, laid_out):
            fitted = fit(shapes, choose_weight_precision(shapes, laid_out, load, machine), load, machine)
            memory = plan_sampling(shapes, fitted, load, machine, footprint(shapes, fitted, load, machine)).footprint
            found.append(Option(fitted, memory, memory.utilization(machine), _seconds(shapes, fitted, load, machine)))
    return sorted(found, key=lambda option: option.seconds)


def _methods(shapes: ModelShapes, config: Config, any_method: bool) -> Iterator[Config]:
    model, train, optimizer = config.model, config.train, config.optimizer
    stored = shapes.architecture.stored_quantization
    adapters = [None, LoraAdapter()] if any_method else [config.adapter]
    quantizations = [model.quantize] if "quantize" in model.model_fields_set or stored else ["none", "nf4"]
    precisions = ["bf16", "fp32"] if train.precision == "auto" else [train.precision]
    if train.weight_precision == "bf16":
        adapters, precisions = adapters[:1], precisions[:1]
    for adapter, quantize, precision in product(adapters, quantizations, precisions):
        varies = not adapter and not {"name", "betas", "eps"} & optimizer.model_fields_set
        for name in ["adamw", "adamw_8bit", "adafactor"] if varies else [optimizer.name]:
            if adapter or (quantize == "none" and not stored):
                yield config.with_values(
                    adapter=adapter,
                    model=model.with_values(quantize=quantize),
                    train=train.with_values(precision=precision),
                    optimizer=optimizer.with_values(name=name),
                )


def _layouts(config: Config, machine: Machine) -> Iterator[Any]:
    given = config.parallel
    held = {key: getattr(given, key) for key in given.model_fields_set & {"engine", "zero_stage", "offload"}}
    for engine, stage, offload in LAYOUTS:
        values = {"engine": engine, "zero_stage": stage if engine == "deepspeed" else None, "offload": offload}
        # Unless it is asked for: one device gains only by offloading, and a CPU has nowhere to offload to.
        if machine.ranks > 1:
            useful = engine != "single"
        else:
            useful = engine == "single" or offload != "none" or held.get("engine") == engine
        useful &= offload == "none" or config.train.device == "cuda" or "offload" in held
        if useful and all(value in ("auto", values[key]) for key, value in held.items()):
            layout = given.with_values(engine=engine, offload=offload)
            yield layout.with_values(zero_stage=stage) if engine == "deepspeed" else layout


def _seconds(shapes: ModelShapes, config: Config, load: Workload, machine: Machine) -> float:
    train, parallel, ranks = config.train, config.parallel, machine.ranks
    tokens, parameters = load.step / ranks, shapes.parameters
    batches = math.ceil(tokens / load.micro_batch(config, ranks))
    trained = sum(map(math.prod, shapes.trained(config.adapter)))
    passes = (2 if config.adapter else 3) + bool(train.recompute)
    on_cpu = train.device == "cpu"
    rate = OPERATIONS["fp32" if on_cpu else train.precision]
    seconds = 2 * passes * parameters * (tokens + batches * TOKENS_TO_FILL_A_DEVICE) / rate
    if config.model.quantize != "none":
        seconds += batches * passes * parameters * 5 / DEVICE_BYTES
    seconds += trained * {"adamw_8bit": 40, "adafactor": 80}.get(config.optimizer.name, 30) / DEVICE_BYTES
    seconds += trained * 120 * config.trains_in_bf16 / DEVICE_BYTES  # widening and rounding
    weights = parameters * (4 if train.precision == "fp32" else 0.5 if config.model.quantize == "nf4" else 2)
    reduced_each_time = engine_spec(parallel).zero_stage >= 2
    sent = (
        4 * trained * (1 + (batches if reduced_each_time else 1))
        + 2 * weights * batches * engine_spec(parallel).shards_weights
    )
    seconds += sent * (ranks - 1) / ranks / PEER_BYTES
    if parallel.offload != "none":
        seconds += trained / ranks * ((4 + 4 * batches) / HOST_BYTES + machine.local_ranks / HOST_UPDATES)
    if parallel.offload == "all":
        seconds += 2 * batches * weights / ranks / HOST_BYTES
    return seconds * (1.05 if engine_spec(parallel).has_master_weights else 1)
