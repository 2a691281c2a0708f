"""Makes a prepared run fit to be compared between layouts."""

import re
from dataclasses import replace
from typing import Any

from surefit.config import ONE_PROCESS, LoraAdapter
from surefit.config.schema import RANDOM_SETTING
from surefit.core.events import Emit, Note
from surefit.core.world import World
from surefit.memory_plan.auto import AIM, fit
from surefit.memory_plan.footprint import footprint
from surefit.training.job import Verification
from surefit.training.resolve import Settled, settle
from surefit.training.resolve_data import Prepared

# All that makes a result depend on how a step is cut.
CUT_DEPENDENT = re.compile(rf"{RANDOM_SETTING.pattern}|aux_loss_coef$|z_loss_coef$")
DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


def for_trial(prepared: Prepared, trial: Verification, world: World, emit: Emit) -> Prepared:
    config, architecture = prepared.config, prepared.architecture
    settled = settle(prepared, world)
    config = config.with_values(parallel=settled.config.parallel)  # as the whole model would have it
    for owner in (architecture.config, architecture.text):
        for key, value in owner.to_dict().items():
            if CUT_DEPENDENT.search(key) and isinstance(value, float):
                setattr(owner, key, 0.0)
    if isinstance(config.adapter, LoraAdapter):
        config = config.with_values(adapter=config.adapter.with_values(dropout=0.0))
    if config.model.quantize == "int8":
        config = config.with_values(model=config.model.with_values(int8_threshold=0.0))
    depth = architecture.text.num_hidden_layers
    layers = trial.layers or world.gather("choosing how many layers to verify", _layers_that_fit(settled))[0]
    if layers < depth:
        _keep_first(architecture.text, layers)
        config = config.with_values(checks=config.checks.with_values(warn=[*config.checks.warn, "unused-weights"]))
        why = "" if trial.layers else ", since one process cannot hold more"
        emit(Note(f"only the first {layers} of {depth} layers are verified{why}", warning=True))
        if config.adapter and config.adapter.init_from:
            emit(Note("they get a new adapter, not the one in adapter.init_from", warning=True))
            config = config.with_values(adapter=config.adapter.with_values(init_from=None))
    return replace(prepared, config=config)


def _layers_that_fit(settled: Settled) -> int:
    config, hardware, shapes, load, machine, _ = settled
    config = config.with_values(parallel=ONE_PROCESS)
    alone = machine._replace(ranks=1, local_ranks=1, device_memory=hardware.memory)
    depth = shapes.architecture.text.num_hidden_layers

    def fits(layers: int) -> bool:
        first = shapes.with_share_of_blocks(layers / depth)
        return footprint(first, fit(first, config, load, alone, False), load, alone, False).utilization(alone) <= AIM

    return next(filter(fits, range(depth, 0, -1)), 1)


def _keep_first(text: Any, layers: int) -> None:
    depth = text.num_hidden_layers
    for key, value in text.to_dict().items():
        if "layer" in key and isinstance(value, list) and len(value) == depth:
            setattr(text, key, value[:layers])
    for key in DEPTHS:
        if getattr(text, key, None):
            setattr(text, key, min(layers, getattr(text, key)))
