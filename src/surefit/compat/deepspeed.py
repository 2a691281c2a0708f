"""The keys of a DeepSpeed JSON. A section's fate is that of every key in it."""

from surefit.compat.fates import Fate, NotNeeded, Translated, Unsupported, each, one_of

STAGES = {str(stage): {"parallel.engine": "deepspeed", "parallel.zero_stage": stage} for stage in (1, 2, 3)}
STAGE = Translated("parallel.zero_stage", {"0": {"parallel.engine": "ddp"}, **STAGES})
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
    "train_batch_size": Translated("train.batch_size"),
    "train_micro_batch_size_per_gpu": Translated("micro-batch"),
    "gradient_accumulation_steps": Translated("accumulation"),
    "gradient_clipping": Translated("optimizer.clip"),
    **{
        f"{half}.enabled": Translated("train.precision", {"true": {"train.precision": half}, "false": {half: False}})
        for half in ("bf16", "fp16")
    },
    "zero_optimization.stage": STAGE,
    "zero_optimization.offload_optimizer.device": OFFLOAD_OPTIMIZER,
    "zero_optimization.offload_param.device": OFFLOAD_WEIGHTS,
    "optimizer.type": one_of("optimizer.name", {"adamw": "adamw"}),
    **{f"optimizer.params.{name}": Translated(f"optimizer.{name}") for name in ("lr", "betas", "eps", "weight_decay")},
    **each(TUNING, SIZED, "zero_optimization."),
    **each(SAVING, NotNeeded("every export is whole, and every checkpoint fits any layout"), "zero_optimization."),
    **each(SCALING, NotNeeded("a step that overflows is repeated at a lower scale"), "fp16."),
    **each("steps_per_print wall_clock_breakdown _comment", NotNeeded("every step is logged")),
    **each("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", NotNeeded("the optimizer is torch's")),
    "scheduler": Unsupported("remove it, and set optimizer.schedule and optimizer.warmup_steps"),
    **each("tensor_parallel sparse_attention compile pipeline", Unsupported("remove it")),
}
