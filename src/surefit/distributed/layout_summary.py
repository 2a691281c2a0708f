"""What a settled layout means for loading, and in words."""

from surefit.config import Config, ParallelConfig
from surefit.config.layouts import ENGINE_NAMES
from surefit.core.world import World
from surefit.models.sharded_loading import ShardedLoader


def loader_for(config: Config, world: World) -> ShardedLoader:
    """ZeRO-1 and 2 hold a model that is trained in full in bf16, and may have no room for it in fp32."""
    layout = config.parallel
    enabled = layout.splits_weights or (layout.has_masters and not config.adapter)
    return ShardedLoader(world, enabled, on_host=layout.offload != "none")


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
