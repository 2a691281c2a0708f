"""The keys of a DeepSpeed JSON. A section's fate is that of every key in it."""

from typing import Any

from surefit.compat.fates import Fate, NotNeeded, Settings, Translated, Unsupported, each, one_of, same


def _stage(value: Any) -> Settings:
    stage = {0: 0, 1: 1, 2: 2, 3: 3}[value]
    return {"parallel.engine": "deepspeed", "parallel.zero_stage": stage} if stage else {"parallel.engine": "ddp"}


STAGE = Translated("parallel.zero_stage", _stage)
OFFLOAD_OPTIMIZER = one_of("parallel.offload", {"cpu": "optimizer", "none": None})
OFFLOAD_WEIGHTS = one_of("parallel.offload", {"cpu": "all", "none": None})
SIZED = NotNeeded("surefit sizes its buffers from the model")
TUNING = """
    allgather_partitions allgather_bucket_size overlap_comm reduce_scatter reduce_bucket_size contiguous_gradients
    sub_group_size stage3_prefetch_bucket_size stage3_param_persistence_threshold stage3_max_live_parameters
    stage3_max_reuse_distance max_live_parameters max_reuse_distance round_robin_gradients
    offload_optimizer.pin_memory offload_param.pin_memory
"""
SCALING = "loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale auto_cast"
SAVING = "stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save elastic_checkpoint"

KEYS: dict[str, Fate] = {
    "train_batch_size": same("train.batch_size"),
    "train_micro_batch_size_per_gpu": same("micro-batch"),
    "gradient_accumulation_steps": same("accumulation"),
    "gradient_clipping": same("optimizer.clip"),
    "bf16.enabled": Translated(
        "train.precision", lambda on: {True: {"train.precision": "bf16"}, False: {"bf16": on}}[on]
    ),
    "fp16.enabled": Translated(
        "train.precision", lambda on: {True: {"train.precision": "fp16"}, False: {"fp16": on}}[on]
    ),
    "zero_optimization.stage": STAGE,
    "zero_optimization.offload_optimizer.device": OFFLOAD_OPTIMIZER,
    "zero_optimization.offload_param.device": OFFLOAD_WEIGHTS,
    "optimizer.type": one_of("optimizer.name", {"AdamW": "adamw", "adamw": "adamw"}),
    **{f"optimizer.params.{name}": same(f"optimizer.{name}") for name in ("lr", "betas", "eps", "weight_decay")},
    **each(TUNING, SIZED, "zero_optimization."),
    **each(SAVING, NotNeeded("every export is whole, and every checkpoint fits any layout"), "zero_optimization."),
    **each(SCALING, NotNeeded("a step that overflows is repeated at a lower scale"), "fp16."),
    **each("steps_per_print wall_clock_breakdown _comment", NotNeeded("every step is logged")),
    **each("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", NotNeeded("the optimizer is torch's")),
    "scheduler": Unsupported("remove it, and set optimizer.schedule and optimizer.warmup_steps"),
    **each("tensor_parallel sparse_attention compile pipeline", Unsupported("remove it")),
}
