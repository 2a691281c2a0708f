"""Starts DeepSpeed on our process group, and writes its config."""

import os
import warnings
from typing import Any

import torch
from torch import nn

from surefit.distributed.engine import Engine
from surefit.models.blocks import blocks_of, outside_blocks

# These count elements. DeepSpeed's own defaults, ten times as large, keep a small model whole on every rank.
LARGEST_BUCKET = 50_000_000
LARGEST_UPDATE = 100_000_000


def start_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type  # DeepSpeed would otherwise guess from the installed packages.
    os.environ["LOCAL_RANK"] = str(device.index or 0)  # DeepSpeed takes this for its device
    # DeepSpeed 0.20 calls collectives by names that torch 2.13 warns of, on every call.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    import deepspeed

    if device.type == "cpu":
        deepspeed.accelerator.set_accelerator(_cpu_without_compiling())
    deepspeed.init_distributed("nccl" if device.type == "cuda" else "gloo")
    return deepspeed


def _cpu_without_compiling() -> Any:
    """On a CPU DeepSpeed compiles a kernel that only inference uses, under a lock that outlives a killed run."""
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    class Uncompiled(CPU_Accelerator):
        def create_op_builder(self, name: str) -> Any:
            return None if name == "ShareMemCommBuilder" else super().create_op_builder(name)

    return Uncompiled()


def zero_config(engine: Engine, module: nn.Module, clip: float, native_bf16: bool) -> dict[str, Any]:
    stage, offload, on_gpu = engine.parallel.zero_stage, engine.parallel.offload, engine.hardware.device.type == "cuda"
    block = max(sum(weight.numel() for weight in unit.parameters()) for unit in blocks_of(module) or [module])
    options: dict[str, Any] = {str(key): value for key, value in engine.parallel.zero_options.items()}
    bucket = min(block, LARGEST_BUCKET)
    host = {"device": "cpu", "pin_memory": options.pop("pin_memory", True) and on_gpu}
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "overlap_comm": on_gpu and stage > 1}
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": block,
            "stage3_max_live_parameters": 2 * block + sum(weight.numel() for weight in outside_blocks(module)),
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
            "sub_group_size": min(8 * block, LARGEST_UPDATE),
        }
    if offload != "none":
        zero["offload_optimizer"] = host
    if offload == "all":
        zero["offload_param"] = host
    config = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed requires this key, but we make the micro-batches.
        "gradient_clipping": clip,
        "zero_optimization": zero | options,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, and needs no compiler
    }
    if native_bf16:
        config["bf16"] = {"enabled": True, "check_grad_overflow": True}
    if native_bf16 and stage > 1:  # at stage 1 this would select another optimizer, which has no offload
        config |= {"data_types": {"grad_accum_dtype": "fp32"}, "communication_data_type": "fp32"}
    return config
