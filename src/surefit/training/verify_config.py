"""Adjusts a config for `surefit verify`: nothing is random, and the model is cut down to what one process holds."""

import re
from typing import Any

from surefit.config import ONE_PROCESS, LoraAdapter
from surefit.config.model import DROPOUT_KEY
from surefit.core.events import Emit, Note
from surefit.core.world import World
from surefit.memory_plan.auto import TARGET_UTILIZATION, choose_micro_batch
from surefit.memory_plan.footprint import Scenario
from surefit.resolved_config import ResolvedConfig
from surefit.training.job import Verification

# These settings make a result depend on how a step is divided into ranks and micro-batches.
CUT_DEPENDENT = re.compile(rf"{DROPOUT_KEY.pattern}|aux_loss_coef$|z_loss_coef$")
DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


def for_verification(config: ResolvedConfig, verification: Verification, world: World, emit: Emit) -> ResolvedConfig:
    """The engine stays the one that was chosen for the whole model."""
    architecture = config.architecture
    for owner in (architecture.config, architecture.text):
        for key, value in owner.to_dict().items():
            if CUT_DEPENDENT.search(key) and isinstance(value, float):
                setattr(owner, key, 0.0)
    if isinstance(config.adapter, LoraAdapter):
        config = config.with_values(adapter=config.adapter.with_values(dropout=0.0))
    if config.model.quantize == "int8":
        config = config.with_values(model=config.model.with_values(int8_threshold=0.0))
    depth = architecture.text.num_hidden_layers
    layers = verification.layers or world.gather("choosing how many layers to verify", _layers_that_fit(config))[0]
    if layers < depth:
        _keep_first(architecture.text, layers)
        config = config.with_values(checks=config.checks.with_values(warn=[*config.checks.warn, "unused-weights"]))
        why = "" if verification.layers else ", since one process cannot hold more"
        emit(Note(f"only the first {layers} of {depth} layers are verified{why}", warning=True))
        if config.adapter and config.adapter.init_from:
            emit(Note("those layers get a new adapter instead of the one in adapter.init_from", warning=True))
            config = config.with_values(adapter=config.adapter.with_values(init_from=None))
    return config.planned_again()


def _layers_that_fit(resolved: ResolvedConfig) -> int:
    shapes, load = resolved.memory.shapes, resolved.memory.workload
    config = resolved.with_values(parallel=ONE_PROCESS, train=resolved.memory.asked)
    alone = resolved.memory.machine._replace(ranks=1, local_ranks=1, device_memory=resolved.hardware.memory)
    depth = shapes.architecture.text.num_hidden_layers

    def fits(layers: int) -> bool:
        first = shapes.with_share_of_blocks(layers / depth)
        return choose_micro_batch(Scenario(first, config, load, alone, False)).utilization <= TARGET_UTILIZATION

    return next(filter(fits, range(depth, 0, -1)), 1)


def _keep_first(text: Any, layers: int) -> None:
    depth = text.num_hidden_layers
    for key, value in text.to_dict().items():
        if "layer" in key and isinstance(value, list) and len(value) == depth:
            setattr(text, key, value[:layers])
    for key in DEPTHS:
        if getattr(text, key, None):
            setattr(text, key, min(layers, getattr(text, key)))
