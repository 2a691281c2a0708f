"""From what files say of launching and sharding, to the keys under `parallel`."""

import os

from surefit.compat.batch_size import ranks_of
from surefit.compat.merged_settings import Ledger
from surefit.config.schema import ZERO_OPTIONS
from surefit.launcher.topology import local_processes

# The facts that they follow from.
LAUNCH = "the launch"  # single or ddp; any sharding goes on top of it
SHARDING, STAGE = "the engine", "the ZeRO stage"
OPTIMIZER_ON, WEIGHTS_ON = "where the optimizer is kept", "where the weights are kept"  # cpu or none
FSDP_OFFLOAD, GROUP = "FSDP's offload", "the ranks that a copy is sharded across"  # 0 for those of one machine
OF_ZERO = (STAGE, OPTIMIZER_ON, WEIGHTS_ON, *ZERO_OPTIONS)


def settle_layout(ledger: Ledger) -> None:
    stage = ledger.held(STAGE)
    if stage and stage.value:
        ledger.claim(SHARDING, stage.giving("deepspeed"), "parallel.engine")
    engine = ledger.held(SHARDING)
    if stage and not stage.value and (not engine or engine.value == "deepspeed"):
        engine = stage.giving("ddp")
    if engine := engine or ledger.held(LAUNCH):
        ledger.claim("parallel.engine", engine)
    chosen = ledger.config.parallel.named_engine
    for own, facts, settle in (("deepspeed", OF_ZERO, _zero), ("fsdp", (FSDP_OFFLOAD, GROUP), _fsdp)):
        if chosen == own:
            settle(ledger)
            continue
        for claim in (claim for fact in facts for claim in ledger.claims(fact) if fact != STAGE or claim.value):
            ledger.set_aside(claim, f"the engine is not {own}")


def _zero(ledger: Ledger) -> None:
    if (stage := ledger.held(STAGE)) and stage.value:
        ledger.claim("parallel.zero_stage", stage)
    number, optimizer, weights = ledger.config.parallel.zero_stage, ledger.held(OPTIMIZER_ON), ledger.held(WEIGHTS_ON)
    if weights and weights.value == "cpu" and number < 3:
        ledger.set_aside(weights, f"ZeRO-{number} keeps the weights on the device", warns=True)
        weights = None
    if weights and weights.value == "cpu":
        ledger.claim("parallel.offload", weights.giving("all"))
    elif optimizer:
        ledger.claim("parallel.offload", optimizer.giving("optimizer" if optimizer.value == "cpu" else "none"))
    for name in ZERO_OPTIONS:
        if name.startswith(("stage3_", "sub_group")) and number < 3:
            ledger.set_aside(ledger.held(name), f"ZeRO-{number} does not read it")
        elif option := ledger.held(name):
            ledger.claim(f"parallel.zero_options.{name}", option)


def _fsdp(ledger: Ledger) -> None:
    if offload := ledger.held(FSDP_OFFLOAD):
        ledger.claim("parallel.offload", offload.giving("all" if offload.value else "none"))
    if group := ledger.held(GROUP):
        here = os.environ.get("LOCAL_WORLD_SIZE", "")
        across = group.value or (int(here) if here.isdecimal() else local_processes(ledger.config))
        if group.value or across < ranks_of(ledger.config):
            ledger.claim("parallel.shard_across", group.giving(across))
