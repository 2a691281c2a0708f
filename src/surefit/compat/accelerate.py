"""The keys of an accelerate YAML. A section's fate is that of every key in it."""

from surefit.compat import deepspeed
from surefit.compat.fates import Fate, NotNeeded, Unsupported, each, one_of, same

ENGINES = {"NO": "single", "MULTI_GPU": "ddp", "MULTI_CPU": "ddp", "FSDP": "fsdp", "DEEPSPEED": "deepspeed"}
LAUNCHING = """
    compute_environment debug downcast_bf16 enable_cpu_affinity main_training_function rdzv_backend same_network
    tpu_env tpu_use_cluster tpu_use_sudo deepspeed_config.deepspeed_multinode_launcher
"""

KEYS: dict[str, Fate] = {
    "distributed_type": one_of("parallel.engine", ENGINES | {False: "single"}),  # YAML reads a bare NO as false
    "mixed_precision": one_of("train.precision", {"no": "fp32", False: "fp32", "bf16": "bf16", "fp16": "fp16"}),
    "num_processes": same("parallel.processes"),
    "num_machines": one_of("parallel.machines", {1: None}),
    "machine_rank": one_of("parallel.machine_rank", {0: None}),
    "gpu_ids": one_of("parallel.processes", {"all": None}),
    "use_cpu": one_of("train.device", {True: "cpu", False: None}),
    "deepspeed_config.deepspeed_config_file": same("parallel.deepspeed_config"),
    "deepspeed_config.zero_stage": deepspeed.STAGE,
    "deepspeed_config.offload_optimizer_device": deepspeed.OFFLOAD_OPTIMIZER,
    "deepspeed_config.offload_param_device": deepspeed.OFFLOAD_WEIGHTS,
    "deepspeed_config.gradient_accumulation_steps": same("accumulation"),
    "deepspeed_config.gradient_clipping": same("optimizer.clip"),
    **each(LAUNCHING, NotNeeded("surefit starts its own ranks")),
    **each("zero3_init_flag zero3_save_16bit_model", NotNeeded("no rank loads the whole model"), "deepspeed_config."),
    **each("fsdp_config main_process_ip main_process_port", Unsupported("remove it, and use the keys under parallel")),
    **each("fp8_config megatron_lm_config dynamo_config dynamo_backend", Unsupported("remove it")),
}
