"""Settles the layout from the config, the ranks and the model's shapes, before any weights are loaded."""

from typing import Any

from torch import nn

from surefit.config import Config, ParallelConfig
from surefit.config.layouts import ENGINE_NAMES, unfit, why_weights_cannot_split
from surefit.models.architecture import Architecture
from surefit.models.hardware import Hardware
from surefit.models.memory import Shares, fits_one_device
from surefit.models.scattering import Scatter
from surefit.ranks.world import World


def choose_layout(
    config: Config, architecture: Architecture, hardware: Hardware, memory: int, world: World
) -> ParallelConfig:
    engine = config.parallel.named_engine
    if engine == "auto" and world.size == 1:
        engine = "single"
    if engine not in ("single", "ddp"):
        skeleton = architecture.skeleton(config.model.trust_remote_code)
        obstacle = _why_ranks_would_part(skeleton)
        if engine == "auto" or config.parallel.splits_weights:
            quantization = architecture.stored_quantization or config.model.quantize
            obstacle = obstacle or why_weights_cannot_split(config, quantization)
        if engine == "auto":
            fits = fits_one_device(skeleton.num_parameters(), config, hardware, memory)
            engine = "ddp" if fits or obstacle else "fsdp"
        elif obstacle:
            raise unfit(f"{ENGINE_NAMES[engine]} cannot shard {obstacle[0]}", f"{obstacle[1]}; DDP can train it")
    return config.parallel.with_values(engine=engine, processes=len(world.neighbours))


def _why_ranks_would_part(skeleton: Any) -> tuple[str, str] | None:
    """Under sharding, every rank must run the same layers."""
    for key, value in skeleton.config.get_text_config().to_dict().items():
        if key.endswith("layerdrop") and value:
            return f"a model that skips layers at random ({key} is {value})", f"set model.config.{key} to 0"
    for name, layer in skeleton.named_modules():
        if name.endswith("experts") and isinstance(layer, nn.ModuleList | nn.ModuleDict):
            return (
                f"{name}, whose experts are separate layers that run only on some ranks",
                "set parallel.engine to ddp",
            )
    return None


def scatter_for(config: Config, world: World) -> Scatter:
    """ZeRO-1 and 2 hold a model that is trained in full in bf16, and may have no room for it in fp32."""
    layout = config.parallel
    enabled = layout.splits_weights or (layout.engine == "deepspeed" and not config.adapter)
    return Scatter(world, enabled, on_host=layout.offload != "none")


def shares_of(layout: ParallelConfig, ranks: int, on_gpu: bool) -> Shares:
    part, stage = 1 / (layout.shard_across or ranks), {"fsdp": 3, "deepspeed": layout.zero_stage}.get(layout.engine, 0)
    offload = layout.offload if on_gpu else "none"
    return Shares(
        weights=0 if offload == "all" else part if stage >= 3 else 1,
        gradients=1 if stage < 2 else part if offload == "none" else 0,
        optimizer=1 if stage < 1 else part if offload == "none" else 0,
    )


def describe_layout(layout: ParallelConfig, world: World) -> str:
    """The engine, and a line for each rank."""
    across = layout.shard_across or world.size
    name = f"DeepSpeed ZeRO-{layout.zero_stage}" if layout.engine == "deepspeed" else ENGINE_NAMES[layout.engine]
    name += f", in groups of {across}" if across < world.size else ""
    name += {"none": "", "optimizer": ", optimizer on the host", "all": ", weights and optimizer on the host"}[
        layout.offload
    ]
    if layout.engine == "ddp":
        holds = "a whole copy"
    elif layout.splits_weights:
        holds = f"1/{across} of the weights"
    else:
        holds = f"all weights and 1/{across} of the optimizer"
    lines = [
        f"  rank {rank}  {host}  pid {pid}  {device}  1/{world.size} of each step, {holds}"
        for rank, (host, pid, device) in enumerate(world.members)
    ]
    return "\n".join([f"ranks: {world.size} under {name}; {world.introduction}", *lines])
