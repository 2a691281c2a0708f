"""The keys of an accelerate YAML. A section's fate is that of every key in it."""

from surefit.compat import deepspeed
from surefit.compat.fates import Fate, NotNeeded, Translated, Unsupported, each, one_of

ENGINES = {"no": "single", "multi_gpu": "ddp", "multi_cpu": "ddp", "fsdp": "fsdp", "deepspeed": "deepspeed"}
LAUNCHING = """
    compute_environment debug downcast_bf16 enable_cpu_affinity main_training_function rdzv_backend same_network
    tpu_env tpu_use_cluster tpu_use_sudo main_process_port deepspeed_config.deepspeed_multinode_launcher
"""

KEYS: dict[str, Fate] = {
    "distributed_type": one_of("parallel.engine", ENGINES | {"false": "single"}),  # YAML reads a bare NO as false
    "mixed_precision": one_of("train.precision", {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16"}),
    "num_processes": Translated("parallel.processes"),
    "num_machines": one_of("parallel.machines", {"1": None}),
    "machine_rank": one_of("parallel.machine_rank", {"0": None}),
    "gpu_ids": one_of("parallel.processes", {"all": None}),
    "dynamo_backend": Translated("compiling", {"no": {}, "false": {}}),
    "use_cpu": one_of("train.device", {"true": "cpu", "false": None}),
    "deepspeed_config.deepspeed_config_file": Translated("parallel.deepspeed_config"),
    "deepspeed_config.zero_stage": deepspeed.STAGE,
    "deepspeed_config.offload_optimizer_device": deepspeed.OFFLOAD_OPTIMIZER,
    "deepspeed_config.offload_param_device": deepspeed.OFFLOAD_WEIGHTS,
    "deepspeed_config.gradient_accumulation_steps": Translated("accumulation"),
    "deepspeed_config.gradient_clipping": Translated("optimizer.clip"),
    **each(LAUNCHING, NotNeeded("surefit starts its own ranks")),
    **each("zero3_init_flag zero3_save_16bit_model", NotNeeded("no rank loads the whole model"), "deepspeed_config."),
    **each("fsdp_config main_process_ip", Unsupported("remove it, and use the keys under parallel")),
    **each("fp8_config megatron_lm_config dynamo_config", Unsupported("remove it")),
}
