"""Lists the rules for the FSDP section of accelerate's and axolotl's files, as FSDP1 and FSDP2 spell it."""

from surefit.compat.deepspeed import WHOLE_EXPORT
from surefit.compat.key_rules import Combined, NotNeeded, Rules, Translated, each, switch
from surefit.compat.parallel import FSDP_OFFLOAD, GROUP, SHARDING

FULLY = NotNeeded("weights, gradients and optimizer state are always all sharded, a block at a time")
HYBRID = {SHARDING: "fsdp", GROUP: 0}
STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), FULLY),
    **dict.fromkeys(("shard_grad_op", "2", "false"), FULLY),
    **dict.fromkeys(("no_shard", "3"), {SHARDING: "ddp"}),  # noqa: RUF024 - The shared dict is never changed.
    **dict.fromkeys(("hybrid_shard", "4", "hybrid_shard_zero2", "_hybrid_shard_zero2", "5"), HYBRID),
}
WRAPPING = "auto_wrap_policy transformer_layer_cls_to_wrap min_num_params ignored_modules"
TIMING = """
    backward_prefetch backward_prefetch_policy forward_prefetch limit_all_gathers use_orig_params cpu_offload_pin_memory
"""

_PLAIN: Rules = {
    "offload_params": Combined("parallel.offload", bool, FSDP_OFFLOAD),
    "activation_checkpointing": switch("train.recompute"),
    **each("sharding_strategy reshard_after_forward", Translated("parallel.engine", STRATEGIES)),
    "version": NotNeeded("both versions run on FSDP2"),
    "mixed_precision_policy": NotNeeded("train.precision controls this under every engine"),
    **each(WRAPPING, NotNeeded("surefit finds a model's blocks itself")),
    **each(TIMING, NotNeeded("FSDP2 schedules its own gathers")),
    **each("cpu_ram_efficient_loading sync_module_states", NotNeeded("no rank loads the whole model")),
    **each("state_dict_type final_state_dict_type", WHOLE_EXPORT),
}
KEYS: Rules = _PLAIN | {f"fsdp_{name}": rule for name, rule in _PLAIN.items()}
