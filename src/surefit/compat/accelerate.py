"""An accelerate YAML."""

import os
import re

from surefit.compat import deepspeed, fsdp
from surefit.compat.batch_size import ACCUMULATION
from surefit.compat.file_paths import name_file
from surefit.compat.key_reader import Given
from surefit.compat.key_rules import Combined, NotNeeded, Table, Translated, Unsupported, each, within
from surefit.compat.merged_settings import Ledger
from surefit.compat.parallel import GROUP, LAUNCH, OPTIMIZER_ON, SHARDING, STAGE, WEIGHTS_ON
from surefit.config import Draft
from surefit.config.sections import Count, Name, Whole
from surefit.core.diagnoses import Diagnosis
from surefit.distributed.placement import USUAL_PORT

OWN_RANKS = NotNeeded("surefit starts its own ranks")
LAUNCHING = """
    compute_environment debug downcast_bf16 enable_cpu_affinity main_training_function rdzv_backend same_network
    tpu_* command_file commands mpirun_config ipex_config num_cpu_threads_per_process
"""
DEEPSPEED: Table = {
    "deepspeed_config_file": Combined("parallel.deepspeed_config", Name),
    "zero_stage": deepspeed.ZERO_STAGE,
    "offload_optimizer_device": deepspeed.offload(OPTIMIZER_ON),
    "offload_param_device": deepspeed.offload(WEIGHTS_ON),
    "gradient_accumulation_steps": Combined("train.batch_size", Count, ACCUMULATION),
    "gradient_clipping": Translated("optimizer.clip"),
    **each("offload_optimizer_nvme_path offload_param_nvme_path", deepspeed.ON_DISK),
    **each("deepspeed_multinode_launcher deepspeed_hostfile deepspeed_*clusion_filter", OWN_RANKS),
    "zero3_init_flag": NotNeeded("no rank loads the whole model"),
    "zero3_save_16bit_model": deepspeed.WHOLE_EXPORT,
    "deepspeed_moe_layer_cls_names": NotNeeded("a model's blocks are found by themselves"),
}
PARALLELISM: Table = {
    "tp_size": Unsupported("tensor parallelism", idle=(1,)),
    **each("cp_size sp_size", Unsupported("context parallelism", idle=(1,))),
    **each("cp_* sp_*", NotNeeded("it tunes context parallelism")),
    **each("dp_shard_size dp_replicate_size", Combined("parallel.shard_across", Count)),
}
KEYS: Table = {
    "distributed_type": Translated(
        "parallel.engine",
        {
            **{word: {LAUNCH: "single"} for word in ("no", "false")},  # YAML reads a bare NO as false
            **{word: {LAUNCH: "ddp"} for word in ("multi_gpu", "multi_cpu")},
            **{word: {SHARDING: word} for word in ("fsdp", "deepspeed")},
            "megatron_lm": Unsupported("Megatron-LM"),
            **dict.fromkeys(("xla", "tpu"), Unsupported("TPUs")),
        },
    ),
    "mixed_precision": Translated(
        "train.precision", {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": Unsupported("fp8")}
    ),
    "fp16": Translated("train.precision", {"true": "fp16", "false": {"fp16": False}}),
    "num_processes": Combined("parallel.processes", Count),
    "num_machines": Combined("parallel.machines", Count),
    "machine_rank": Combined("parallel.machine_rank", Whole),
    "main_process_ip": Combined("parallel.rendezvous", Name),
    "main_process_port": Combined("parallel.rendezvous", Whole),
    "gpu_ids": Combined("parallel.processes"),
    "use_cpu": Translated("train.device", {"true": "cpu", "false": None}),
    **within("deepspeed_config", DEEPSPEED),
    **within("fsdp_config", fsdp.KEYS),
    **within("parallelism_config", {f"parallelism_config_{name}": fate for name, fate in PARALLELISM.items()}),
    **each(LAUNCHING, OWN_RANKS),
    **each("dynamo_backend dynamo_config", NotNeeded("the fast path has its own fused layers")),
    "fp8_config": NotNeeded("it tunes fp8"),
    "megatron_lm_config": NotNeeded("it tunes Megatron-LM"),
}


def translate(file: Draft, ledger: Ledger) -> None:
    kind = str(file.values.get("distributed_type") or "").strip().lower()
    table = dict(KEYS)
    for engine in {"deepspeed", "fsdp"} - {kind} if "distributed_type" in file.values else ():
        table = {name: fate for name, fate in table.items() if not name.startswith(f"{engine}_config.")}
        table[f"{engine}_config"] = NotNeeded(f"distributed_type is not {engine.upper()}", warns=True)
    given = Given(ledger, file, table, autos=True)
    if "deepspeed_config" not in table and (named := given["deepspeed_config.deepspeed_config_file"]):
        name_file(ledger, "parallel.deepspeed_config", named)
    if kind == "deepspeed" and not ledger.value("parallel.deepspeed_config") and not ledger.held("parallel.zero_stage"):
        ledger.assume(STAGE, 2, "accelerate")
    _ranks(given)
    shards, copies = (given[f"parallelism_config.parallelism_config_dp_{name}_size"] for name in ("shard", "replicate"))
    if shards and copies and copies.value > 1:
        ledger.claim(GROUP, shards)
    given.close("there is one machine")


def _ranks(given: Given) -> None:
    """accelerate counts the processes of all machines."""
    ledger, machines = given.ledger, given.value("num_machines", 1)
    if total := given["num_processes"]:
        if total.value % machines:
            message = f"{total.said}, which {machines} machines cannot share equally"
            ledger.refuse(Diagnosis("bad-config", message, at=total.place), "parallel.processes")
        ledger.claim("parallel.processes", total.giving(max(1, total.value // machines)))
    if gpus := given["gpu_ids"]:
        numbers = re.findall(r"\w+", str(gpus.value).lower())
        if numbers in (["all"], [str(number) for number in range(len(numbers))]):
            ledger.set_aside(gpus, "ranks take the GPUs in order")
        elif os.environ.get("CUDA_VISIBLE_DEVICES") == ",".join(numbers):
            ledger.set_aside(gpus, "CUDA_VISIBLE_DEVICES says the same")
        else:
            ledger.lacks(gpus, "a key that picks GPUs", f"set CUDA_VISIBLE_DEVICES={','.join(numbers)}")
    if machines > 1:
        given.pass_on("num_machines")
    if ledger.config.parallel.machines > 1:
        given.pass_on("machine_rank")
        if host := given["main_process_ip"]:
            port = given.value("main_process_port", USUAL_PORT)
            ledger.claim("parallel.rendezvous", host.giving(f"{host.value}:{port}"))
