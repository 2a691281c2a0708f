"""The FSDP section that accelerate's and axolotl's files share, in the spellings of both of its versions."""

from surefit.compat.key_rules import Combined, NotNeeded, Table, Translated, each, switch
from surefit.compat.parallel import FSDP_OFFLOAD, GROUP, SHARDING

FULLY = NotNeeded("weights, gradients and optimizer state are always all sharded, a block at a time")
HYBRID = {SHARDING: "fsdp", GROUP: 0}
STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), FULLY),
    **dict.fromkeys(("shard_grad_op", "2", "false"), FULLY),
    **dict.fromkeys(("no_shard", "3"), {SHARDING: "ddp"}),  # noqa: RUF024 - never changed
    **dict.fromkeys(("hybrid_shard", "4", "hybrid_shard_zero2", "_hybrid_shard_zero2", "5"), HYBRID),
}
WRAPPING = "auto_wrap_policy transformer_layer_cls_to_wrap min_num_params ignored_modules"
TIMING = """
    backward_prefetch backward_prefetch_policy forward_prefetch limit_all_gathers use_orig_params cpu_offload_pin_memory
"""

_PLAIN: Table = {
    "offload_params": Combined("parallel.offload", bool, FSDP_OFFLOAD),
    "activation_checkpointing": switch("train.recompute"),
    **each("sharding_strategy reshard_after_forward", Translated("parallel.engine", STRATEGIES)),
    "version": NotNeeded("FSDP2 runs both"),
    "mixed_precision_policy": NotNeeded("train.precision governs every engine"),
    **each(WRAPPING, NotNeeded("a model's blocks are found by themselves")),
    **each(TIMING, NotNeeded("FSDP2 times its own gathers")),
    **each("cpu_ram_efficient_loading sync_module_states", NotNeeded("no rank loads the whole model")),
    **each(
        "state_dict_type final_state_dict_type",
        NotNeeded("every export is whole, and every checkpoint fits any layout"),
    ),
}
KEYS: Table = _PLAIN | {f"fsdp_{name}": fate for name, fate in _PLAIN.items()}
