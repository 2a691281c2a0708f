"""Translates a DeepSpeed JSON file."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from surefit.compat.batch_size import ACCUMULATION, GLOBAL_BATCH, MICRO_BATCH
from surefit.compat.key_reader import KeyReader
from surefit.compat.key_rules import Combined, NotNeeded, Rules, Translated, Unsupported, each, part_of, switch, within
from surefit.compat.merger import Merger
from surefit.compat.parallel import OPTIMIZER_ON, STAGE, WEIGHTS_ON
from surefit.config import Draft
from surefit.config.parallel import ZERO_OPTIONS, Elements
from surefit.config.sections import Count, Integer, Key, NonNegative, Positive, Share

Lower = BeforeValidator(lambda value: str(value).strip().lower())

ZERO_STAGE = Combined("parallel.zero_stage", Annotated[Integer, Field(ge=0, le=3)], STAGE)
SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
SWITCHES = ("allgather_partitions", "contiguous", "overlap", "reduce_scatter", "round", "use_")
WHOLE_EXPORT = NotNeeded("every export has the whole model, and every checkpoint loads under any layout")
ON_DISK = part_of("offloading to a disk")
OTHER_OPTIMIZER = part_of("an optimizer that surefit lacks")
LOGGING = """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger timers log_level
"""
PINS = "offload_optimizer.pin_memory offload_param.pin_memory cpu_offload_use_pin_memory"
SCALING = "loss_scale loss_scale_window initial_scale_power hysteresis consecutive_hysteresis min_loss_scale auto_cast"


def offload(key: str) -> Translated:
    on_disk = Unsupported("offloading to a disk")
    return Translated("parallel.offload", {"cpu": {key: "cpu"}, "none": {key: "none"}, "nvme": on_disk})


def _option(name: str) -> Combined:
    return Combined(f"parallel.zero_options.{name}", bool if name.startswith(SWITCHES) else Elements, name)


def _precision(name: str) -> Translated:
    return Translated("train.precision", {"true": name, "false": {name: False}})


ZERO: Rules = {
    "stage": ZERO_STAGE,
    **{
        written: _option(name)
        for name in ZERO_OPTIONS
        if name != "pin_memory"
        for written in (name, name.removeprefix("stage3_"))
    },
    "offload_optimizer.device": offload(OPTIMIZER_ON),
    "offload_param.device": offload(WEIGHTS_ON),
    "cpu_offload": switch("parallel.offload", {OPTIMIZER_ON: "cpu"}),
    **each("cpu_offload_param cpu_offload_params", switch("parallel.offload", {WEIGHTS_ON: "cpu"})),
    **each(PINS, Combined("parallel.zero_options.pin_memory", bool)),
    **each("nvme_path buffer_count pipeline_read pipeline_write fast_init", ON_DISK, "offload_optimizer."),
    **each("nvme_path buffer_count buffer_size max_in_cpu", ON_DISK, "offload_param."),
    "offload_optimizer.ratio": Unsupported("offloading a part of the optimizer", off_values=(1,), stops=False),
    **each("super_offload cpuadam_cores_perc", NotNeeded("the optimizer is torch's"), "offload_optimizer."),
    **each("*gather_16bit_weights_on_model_save *gather_fp16_weights_on_model_save", WHOLE_EXPORT),
    **each("elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint", WHOLE_EXPORT),
    **each(
        "ignore_unused_parameters legacy_stage1 memory_efficient_linear override_module_apply leaf_module "
        "*module_granularity_threshold *use_all_reduce_for_fetch_params *allgather_sequential parameter_alignment "
        "compute_grad_norm retain_gpu_grad_partition_until_step log_trace_cache_warnings enable_sanity_checks "
        "save_muon_momentum_buffer_in_memory",
        NotNeeded("surefit drives DeepSpeed a block at a time, and sets this itself"),
    ),
    "zero_quantized_*": Unsupported("ZeRO++'s quantized communication"),
    **each(
        "zero_hpz_partition_size mics_*",
        Unsupported("hybrid sharding under DeepSpeed", off_values=(1, -1), stops=False),
    ),
    **each("zenflow reflow", Unsupported("delayed optimizer updates")),
}

KEYS: Rules = {
    "train_batch_size": Combined("train.batch_size", Count, GLOBAL_BATCH),
    "train_micro_batch_size_per_gpu": Combined("train.batch_size", Count, MICRO_BATCH),
    "gradient_accumulation_steps": Combined("train.batch_size", Count, ACCUMULATION),
    "gradient_clipping": Translated("optimizer.clip"),
    **each("bf16.enabled bfloat16.enabled", _precision("bf16")),
    "fp16.enabled": _precision("fp16"),
    **within("zero_optimization", ZERO),
    "optimizer.type": Translated(
        "optimizer.name",
        {"adamw": "adamw", "adam": "adamw", "fusedadam": "adamw", "sgd": "sgd"}
        | {name: Unsupported(f"the {name} optimizer") for name in ("lamb", "onebitadam", "onebitlamb", "lion", "muon")},
    ),
    "optimizer.params.lr": Combined("optimizer.lr", Positive),
    **{f"optimizer.params.{k}": Translated(f"optimizer.{k}") for k in ("betas", "eps", "weight_decay", "momentum")},
    "optimizer.params.adam_w_mode": Combined("optimizer.name", bool),
    "optimizer.params.bias_correction": Translated(
        "optimizer.name", {"true": None, "false": Unsupported("an optimizer without bias correction")}
    ),
    **each("amsgrad nesterov dampening", Unsupported("this variant of the optimizer"), "optimizer.params."),
    **each("max_coeff min_coeff freeze_step cuda_aware comm_backend_name", OTHER_OPTIMIZER, "optimizer.params."),
    **each(
        "optimizer.params.torch_adam optimizer.legacy_fusion zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
        NotNeeded("the optimizer is torch's"),
    ),
    "scheduler.type": Translated(
        "optimizer.schedule",
        SCHEDULES | {name: Unsupported(f"the {name} schedule") for name in ("onecycle", "lrrangetest")},
    ),
    **within(
        "scheduler.params",
        {
            "warmup_max_lr": Combined("optimizer.lr", Positive),
            "warmup_min_lr": Combined("optimizer.warmup_from", NonNegative),
            "warmup_min_ratio": Combined("optimizer.warmup_from", Share),
            "warmup_num_steps": Combined("optimizer.warmup_steps", Integer),
            "warmup_type": Combined("optimizer.warmup_shape", Annotated[Literal["log", "linear"], Lower]),
            "total_num_steps": Combined("optimizer.decay_end", Count),
            "cos_min_ratio": Combined("optimizer.min_lr_ratio", Share),
            "last_batch_iteration": NotNeeded("the rate follows from the step's number"),
            **each("cycle_* decay_* lr_range_test_*", part_of("a schedule that surefit lacks")),
        },
    ),
    **each(SCALING, NotNeeded("a step that overflows is repeated at a lower scale"), "fp16."),
    **each(
        "fp16.fp16_master_weights_and_grads bf16.bf16_* bf16.immediate_grad_update bf16.check_grad_overflow "
        "communication_data_type data_types torch_autocast amp.opt_level",
        NotNeeded("trained weights, their state and their sums are kept in fp32"),
    ),
    "amp.enabled": Unsupported("Apex's mixed precision", "use fp16 or bf16"),
    **each(
        "prescale_gradients gradient_predivide_factor sparse_gradients disable_allgather gradient_allreduce_op",
        NotNeeded("gradients are summed, and divided once"),
    ),
    **each(LOGGING, NotNeeded("every step is logged")),
    **each("tensorboard wandb csv_monitor comet", Unsupported("DeepSpeed's own monitors (see `track`)", stops=False)),
    "activation_checkpointing": NotNeeded("train.recompute controls this under every engine"),
    **each("checkpoint use_node_local_storage", WHOLE_EXPORT),
    "aio": ON_DISK,
    **each("compile graph_harvesting", NotNeeded("the fast path has its own fused layers")),
    **each("autotuning elasticity", NotNeeded("the memory plan splits a step, for any number of ranks")),
    **each("_* comment cuda_visible_devices", NotNeeded("DeepSpeed does not read it either")),
    "dataloader_drop_last": Unsupported("leaving out an epoch's last, short step"),
    "tensor_parallel.autotp_size": Unsupported("tensor parallelism", "remove it: ZeRO-3 fits as large a model", (1,)),
    "tensor_parallel.*": part_of("tensor parallelism"),
    **each("sequence_parallel_size", Unsupported("sequence parallelism", off_values=(1,))),
    "pipeline": Unsupported("pipeline parallelism"),
    "sparse_attention": Unsupported("sparse attention"),
    "hybrid_engine": NotNeeded("the training ranks also do the sampling"),
    **each("compression_training quantize_training", Unsupported("compression while training")),
    **each("curriculum_learning data_efficiency progressive_layer_drop", Unsupported("DeepSpeed's curricula")),
}


def translate(file: Draft, merger: Merger, at: Key = (), values: Any = None) -> None:
    reader = KeyReader(merger, file, KEYS, at, values, autos=True)
    pins = [reader[f"zero_optimization.{name}"] for name in PINS.split()]
    merger.add("pin_memory", max(filter(None, pins), key=lambda setting: setting.value, default=None))
    optimizer = (file.values if values is None else values).get("optimizer")
    is_adam = isinstance(optimizer, dict) and str(optimizer.get("type")).lower() != "adamw"
    mode = reader["optimizer.params.adam_w_mode"]
    if mode and is_adam and not mode.value and merger.config.optimizer.weight_decay:
        merger.unsupported(mode, "weight decay that is added to the gradient", "remove it to use AdamW's decay")
    rate, peak = reader["optimizer.params.lr"], reader["scheduler.params.warmup_max_lr"]
    if rate and peak and rate.value != peak.value:
        merger.ignore(rate, f"DeepSpeed's scheduler sets the rate, and {peak.as_written}", warns=True)
    merger.add("optimizer.lr", peak or rate)
    if stated := [
        setting for setting in merger.settings_for("optimizer.schedule") if setting.name.endswith("scheduler.type")
    ]:
        _schedule(reader, stated[0].value)
    reader.ignore_rest("the run's schedule does not use it")


def _schedule(reader: KeyReader, shape: str) -> None:
    merger, params = reader.merger, "scheduler.params."
    reader.forward(params + "warmup_num_steps", params + "warmup_type")
    merger.set_default("optimizer.warmup_shape", "log", "DeepSpeed")
    if params + "warmup_num_steps" not in reader.autos:
        merger.set_default("optimizer.warmup_steps", 1000, "DeepSpeed")
    if shape != "constant":
        reader.forward(params + "total_num_steps")
    if shape == "cosine":
        reader.forward(params + "warmup_min_ratio", params + "cos_min_ratio")
        merger.set_default("optimizer.min_lr_ratio", 1e-4, "DeepSpeed")
    elif (least := reader[params + "warmup_min_lr"]) and least.value:
        ratio = least.with_value(least.value / merger.config.rate)
        for key in ("warmup_from", "min_lr_ratio") if shape == "linear" else ("warmup_from",):
            merger.add(f"optimizer.{key}", ratio)


def stock_config(path: str) -> dict[str, Any] | None:
    """Guess the contents of a file from `axolotl fetch deepspeed_configs`, as far as its name tells them."""
    found = re.search(r"deepspeed_configs/zero([123])(_torch_compile|_bf16)?(_cpuoffload_(all|params))?\.json$", path)
    if not found:
        return None
    zero: dict[str, Any] = {"stage": int(found[1])}
    if found[1] == "2" or found[3]:
        zero["offload_param" if found[3] else "offload_optimizer"] = {"device": "cpu"}
    return {"zero_optimization": zero, "bf16": {"enabled": True if found[2] == "_bf16" else "auto"}}
