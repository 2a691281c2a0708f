"""axolotl's keys for the batch, the precision, the cadences, the layout and the trackers."""

from collections.abc import Sequence

from surefit.compat import deepspeed, fsdp
from surefit.compat.axolotl.optimizer import translate_optimizer, translate_schedule
from surefit.compat.batches import ACCUMULATION, MICRO
from surefit.compat.fates import Translated
from surefit.compat.layouts import FSDP_OFFLOAD, GROUP, SHARDING
from surefit.compat.ledger import Claim
from surefit.compat.naming import name_file
from surefit.compat.reading import Given
from surefit.config import Draft
from surefit.config.spans import epochs, share


def translate(given: Given, file: Draft, overrides: Sequence[str]) -> None:
    ledger = given.ledger
    for key, value in {"output": "./model-out", "train.seed": 42, MICRO: 1}.items():
        ledger.assume(key, value, "axolotl")
    if (steps := given["max_steps"]) and steps.value > 0:
        given.pass_on("max_steps")
        given.set_aside("max_steps is given", "num_epochs")
    else:
        given.pass_on("num_epochs")
    if (batch := given["batch_size"]) and batch.value % ledger.value(MICRO, 1):
        ledger.disagree("train.batch_size", batch, ledger.claims(MICRO)[0])
    elif batch:  # of one rank
        accumulation = batch.value // ledger.value(MICRO, 1)
        ledger.claim(
            ACCUMULATION,
            batch.giving(accumulation)._replace(name="batch_size / micro_batch_size", written=accumulation),
        )
    _precision(given)
    config = ledger.draft.overridden(overrides).examine()[0]  # for the length and the rate that will hold
    translate_optimizer(given, config.rate)
    translate_schedule(given, str(file.values.get("lr_scheduler") or "cosine").strip().lower(), config)
    if given.on("save_total_limit"):
        given.pass_on("save_total_limit")
    if saving := _cadence(given, "saves_per_epoch", "save_steps", given["save_strategy"]):
        ledger.claim("train.save_every", saving)
    _layout(given, file)
    _trackers(given)


def translate_evaluation(given: Given) -> None:
    """Once it is known whether there is anything to evaluate on."""
    ledger = given.ledger
    if not (ledger.value("data.eval") or ledger.value("data.eval_share")):
        given.set_aside("there is no held-out data", "eval", "early_stopping", "load_best")
        return
    if every := _cadence(given, "evals_per_epoch", "eval_steps", given.first("eval_strategy", "evaluation_strategy")):
        ledger.claim("train.eval_every", every)
    given.pass_on(*(name for name in ("early_stopping_patience", "load_best_model_at_end") if given.on(name)))


def _cadence(given: Given, per_epoch: str, in_steps: str, strategy: Claim | None) -> Claim | None:
    if count := given.on(per_epoch):
        given.set_aside(f"{per_epoch} is given", in_steps)
        return count.giving(epochs(1 / count.value))
    if steps := given.on(in_steps):
        return steps.giving(share(steps.value) if steps.value < 1 else steps.value)
    if strategy and strategy.value == "epoch":
        return strategy.giving(epochs(1))
    given.ledger.set_aside(strategy, "the last step is always evaluated and saved, and saves follow the clock")
    return None


def _precision(given: Given) -> None:
    ledger, bf16, fp16 = given.ledger, given["bf16"], given["fp16"]
    asked = {
        "bf16": [bf16 if bf16 and bf16.value != "auto" else None, given["bfloat16"]],
        "fp16": [fp16, given["float16"]],
        "fp32": [given["float32"]],
    }
    on = [(precision, claim) for precision, claims in asked.items() for claim in claims if claim and claim.value]
    if any(precision == "bf16" for precision, _ in on) and fp16 and fp16.value:
        ledger.set_aside(fp16, "bf16 is on, and wins there too")
        on.remove(("fp16", fp16))
    for precision, claim in on:
        ledger.claim("train.precision", claim.giving(precision))
    for precision, off in (("bf16", bf16), ("fp16", fp16)) if not on else ():
        if off and off.value is False:
            ledger.claim(precision, off)
    if bf16 and bf16.value is False:
        ledger.assume("train.precision", "fp32", "axolotl")


def _layout(given: Given, file: Draft) -> None:
    ledger = given.ledger
    if (named := given.on("deepspeed")) and isinstance(named.value, dict):
        deepspeed.translate(file, ledger, ("deepspeed",), named.value)
    elif named:
        name_file(ledger, "parallel.deepspeed_config", named)
    options = given.on("fsdp")
    for word in options.value if options and isinstance(options.value, list) else ():
        assert options
        if word == "offload":
            ledger.claim(FSDP_OFFLOAD, options.giving(True))
        elif word != "auto_wrap":
            given.apply(Translated("parallel.engine", fsdp.STRATEGIES), options.giving(word))
    sections = (outcome.claim for outcome in ledger.outcomes.values() if outcome.claim.name.startswith("fsdp_config."))
    if (sharded := options or next(sections, None)) and ledger.value(SHARDING) != "ddp":
        ledger.claim(SHARDING, sharded.giving("fsdp"))
        if options:
            ledger.record(options, "translated", "parallel.engine")
    if (shards := given["dp_shard_size"]) and given.value("dp_replicate_size", 1) > 1:
        ledger.claim(GROUP, shards)
    else:
        ledger.set_aside(shards, "weights that are sharded are sharded across all ranks")


def _trackers(given: Given) -> None:
    for tracker, enabling in (("wandb", "wandb_project"), ("mlflow", "mlflow_experiment_name")):
        on = given.on(f"use_{tracker}") or given[enabling]
        if on and (tracker != "wandb" or given.value("wandb_mode") != "disabled"):
            given.ledger.claim(f"track.{tracker}", on.giving({}))
            given.pass_on(*(f"{tracker}_{name}" for name in given.under(f"{tracker}_")))
        else:
            for claim in given.under(f"{tracker}_").values():
                given.ledger.set_aside(claim, f"{tracker} is not turned on")
