"""A DeepSpeed JSON."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from surefit.compat.batch_size import ACCUMULATION, MICRO, WHOLE
from surefit.compat.key_reader import Given
from surefit.compat.key_rules import Combined, NotNeeded, Table, Translated, Unsupported, each, within
from surefit.compat.merged_settings import Ledger
from surefit.compat.parallel import OPTIMIZER_ON, STAGE, WEIGHTS_ON
from surefit.config import Draft
from surefit.config.errors import Key
from surefit.config.schema import ZERO_OPTIONS, Elements
from surefit.config.sections import Count, NotNegative, Positive, Share, Whole

Lower = BeforeValidator(lambda value: str(value).strip().lower())

ZERO_STAGE = Combined("parallel.zero_stage", Annotated[Whole, Field(ge=0, le=3)], STAGE)
SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
SWITCHES = ("allgather_partitions", "contiguous", "overlap", "reduce_scatter", "round", "use_")
WHOLE_EXPORT = NotNeeded("every export is whole, and every checkpoint fits any layout")
ON_DISK = NotNeeded("it tunes offloading to a disk")
LOGGING = """
    steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger timers log_level
"""
PINS = "offload_optimizer.pin_memory offload_param.pin_memory cpu_offload_use_pin_memory"
SCALING = "loss_scale loss_scale_window initial_scale_power hysteresis consecutive_hysteresis min_loss_scale auto_cast"


def offload(fact: str) -> Translated:
    on_disk = Unsupported("offloading to a disk")
    return Translated("parallel.offload", {"cpu": {fact: "cpu"}, "none": {fact: "none"}, "nvme": on_disk})


def _option(name: str) -> Combined:
    return Combined(f"parallel.zero_options.{name}", bool if name.startswith(SWITCHES) else Elements, name)


def _precision(name: str) -> Translated:
    return Translated("train.precision", {"true": name, "false": {name: False}})


ZERO: Table = {
    "stage": ZERO_STAGE,
    **{
        written: _option(name)
        for name in ZERO_OPTIONS
        if name != "pin_memory"
        for written in (name, name.removeprefix("stage3_"))
    },
    "offload_optimizer.device": offload(OPTIMIZER_ON),
    "offload_param.device": offload(WEIGHTS_ON),
    "cpu_offload": Translated("parallel.offload", {"true": {OPTIMIZER_ON: "cpu"}, "false": None}),
    **each(
        "cpu_offload_param cpu_offload_params",
        Translated("parallel.offload", {"true": {WEIGHTS_ON: "cpu"}, "false": None}),
    ),
    **each(PINS, Combined("parallel.zero_options.pin_memory", bool)),
    **each("nvme_path buffer_count pipeline_read pipeline_write fast_init", ON_DISK, "offload_optimizer."),
    **each("nvme_path buffer_count buffer_size max_in_cpu", ON_DISK, "offload_param."),
    "offload_optimizer.ratio": Unsupported("offloading a part of the optimizer", idle=(1,), stops=False),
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
    **each("zero_hpz_partition_size mics_*", Unsupported("hybrid sharding under DeepSpeed", idle=(1, -1), stops=False)),
    **each("zenflow reflow", Unsupported("delayed optimizer updates")),
}

KEYS: Table = {
    "train_batch_size": Combined("train.batch_size", Count, WHOLE),
    "train_micro_batch_size_per_gpu": Combined("train.batch_size", Count, MICRO),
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
    **{
        f"optimizer.params.{key}": Translated(f"optimizer.{key}")
        for key in ("betas", "eps", "weight_decay", "momentum")
    },
    "optimizer.params.adam_w_mode": Combined("optimizer.name", bool),
    "optimizer.params.bias_correction": Translated(
        "optimizer.name", {"true": None, "false": Unsupported("an optimizer without bias correction")}
    ),
    **each("amsgrad nesterov dampening", Unsupported("this variant of the optimizer"), "optimizer.params."),
    **each(
        "max_coeff min_coeff freeze_step cuda_aware comm_backend_name",
        NotNeeded("it belongs to an optimizer that surefit lacks"),
        "optimizer.params.",
    ),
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
            "warmup_min_lr": Combined("optimizer.warmup_from", NotNegative),
            "warmup_min_ratio": Combined("optimizer.warmup_from", Share),
            "warmup_num_steps": Combined("optimizer.warmup_steps", Whole),
            "warmup_type": Combined("optimizer.warmup_shape", Annotated[Literal["log", "linear"], Lower]),
            "total_num_steps": Combined("optimizer.decay_end", Count),
            "cos_min_ratio": Combined("optimizer.min_lr_ratio", Share),
            "last_batch_iteration": NotNeeded("the rate follows from the step's number"),
            **each("cycle_* decay_* lr_range_test_*", NotNeeded("it belongs to a schedule that surefit lacks")),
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
    "activation_checkpointing": NotNeeded("train.recompute governs every engine"),
    **each("checkpoint use_node_local_storage", WHOLE_EXPORT),
    "aio": ON_DISK,
    **each("compile graph_harvesting", NotNeeded("the fast path has its own fused layers")),
    **each("autotuning elasticity", NotNeeded("the memory plan cuts a step, for any number of ranks")),
    **each("_* comment cuda_visible_devices", NotNeeded("DeepSpeed does not read it either")),
    "dataloader_drop_last": Unsupported("leaving out an epoch's last, short step"),
    "tensor_parallel.autotp_size": Unsupported("tensor parallelism", "remove it: ZeRO-3 holds as large a model", (1,)),
    "tensor_parallel.*": NotNeeded("it tunes tensor parallelism"),
    **each("sequence_parallel_size", Unsupported("sequence parallelism", idle=(1,))),
    "pipeline": Unsupported("pipeline parallelism"),
    "sparse_attention": Unsupported("sparse attention"),
    "hybrid_engine": NotNeeded("the ranks that train sample too"),
    **each("compression_training quantize_training", Unsupported("compression while training")),
    **each("curriculum_learning data_efficiency progressive_layer_drop", Unsupported("DeepSpeed's curricula")),
}


def translate(file: Draft, ledger: Ledger, at: Key = (), values: Any = None) -> None:
    given = Given(ledger, file, KEYS, at, values, autos=True)
    pins = [given[f"zero_optimization.{name}"] for name in PINS.split()]
    if pin := max(filter(None, pins), key=lambda claim: claim.value, default=None):
        ledger.claim("pin_memory", pin)
    own = file.values if values is None else values
    is_adam = isinstance(own.get("optimizer"), dict) and str(own["optimizer"].get("type")).lower() != "adamw"
    if (
        (mode := given["optimizer.params.adam_w_mode"])
        and is_adam
        and not mode.value
        and ledger.config.optimizer.weight_decay
    ):
        ledger.lacks(mode, "weight decay that is added to the gradient", "remove it, for AdamW's decay")
    rate, peak = given["optimizer.params.lr"], given["scheduler.params.warmup_max_lr"]
    if rate and peak and rate.value != peak.value:
        ledger.set_aside(rate, f"DeepSpeed's scheduler sets the rate, and {peak.said}", warns=True)
    if claim := peak or rate:
        ledger.claim("optimizer.lr", claim)
    if stated := [claim for claim in ledger.claims("optimizer.schedule") if claim.name.endswith("scheduler.type")]:
        _schedule(given, stated[0].value)
    given.close("it belongs to another schedule than the run's")


def _schedule(given: Given, shape: str) -> None:
    ledger, params = given.ledger, "scheduler.params."
    given.pass_on(params + "warmup_num_steps", params + "warmup_type")
    ledger.assume("optimizer.warmup_shape", "log", "DeepSpeed")
    if params + "warmup_num_steps" not in given.autos:
        ledger.assume("optimizer.warmup_steps", 1000, "DeepSpeed")
    if shape != "constant":
        given.pass_on(params + "total_num_steps")
    if shape == "cosine":
        given.pass_on(params + "warmup_min_ratio", params + "cos_min_ratio")
        ledger.assume("optimizer.min_lr_ratio", 1e-4, "DeepSpeed")
    elif (least := given[params + "warmup_min_lr"]) and least.value:
        ratio = least.giving(least.value / ledger.config.rate)
        for key in ("warmup_from", "min_lr_ratio") if shape == "linear" else ("warmup_from",):
            ledger.claim(f"optimizer.{key}", ratio)


def stock(path: str) -> dict[str, Any] | None:
    """What the files that `axolotl fetch deepspeed_configs` brings say, as far as their names tell."""
    found = re.search(r"deepspeed_configs/zero([123])(_torch_compile|_bf16)?(_cpuoffload_(all|params))?\.json$", path)
    if not found:
        return None
    zero: dict[str, Any] = {"stage": int(found[1])}
    if found[1] == "2" or found[3]:
        zero["offload_param" if found[3] else "offload_optimizer"] = {"device": "cpu"}
    return {"zero_optimization": zero, "bf16": {"enabled": True if found[2] == "_bf16" else "auto"}}
