"""axolotl's keys for the batch, the precision, the cadences, the layout and the trackers."""

from collections.abc import Sequence

from surefit.compat import deepspeed, fsdp
from surefit.compat.axolotl.optimizer import translate_optimizer, translate_schedule
from surefit.compat.batch_size import ACCUMULATION, MICRO, SHARING
from surefit.compat.file_paths import name_file
from surefit.compat.key_reader import Given
from surefit.compat.key_rules import Translated
from surefit.compat.merged_settings import NOTHING, Claim, plain
from surefit.compat.parallel import FSDP_OFFLOAD, GROUP, SHARDING
from surefit.config import Draft
from surefit.config.intervals import epochs, share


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
    _precision(given, file)
    config = ledger.draft.overridden(overrides).examine()[0]  # for the length and the rate that will hold
    translate_optimizer(given, config.rate)
    translate_schedule(given, config)
    if (kept := given["save_total_limit"]) and kept.value >= 1:
        ledger.claim("train.keep_checkpoints", kept.giving(int(kept.value)))
    else:
        ledger.set_aside(kept, NOTHING)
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
    if given.value("rl"):  # whose trainers have neither
        return
    if given.on("early_stopping_patience"):
        given.pass_on("early_stopping_patience")
    if (best := given.on("load_best_model_at_end")) and _saves_where_it_evaluates(given):
        ledger.claim("train.keep_best", best)
    elif best:
        reason = "axolotl keeps the last step unless save_steps is a multiple of eval_steps; see train.keep_best"
        ledger.set_aside(best, reason, warns=True)


def _saves_where_it_evaluates(given: Given) -> bool:
    """This follows axolotl's arithmetic, in which so many times an epoch is a share of the run."""
    count, steps = plain(given.ledger.value("train.epochs", 1)), []
    for per_epoch, in_steps in (("saves_per_epoch", "save_steps"), ("evals_per_epoch", "eval_steps")):
        times = given.value(per_epoch, 0) * (count if isinstance(count, float) else 1)
        steps.append(1 / times if times > 1 else given.value(in_steps))
    return all(steps) and steps[0] % steps[1] == 0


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


def _precision(given: Given, file: Draft) -> None:
    """There bf16 is `auto` unless it is written, and then wins over float16 and float32, but not over fp16."""
    ledger, bf16, fp16 = given.ledger, given["bf16"], given["fp16"]
    is_auto = bf16.value == "auto" if bf16 else "bf16" not in file.values
    wishes = [
        ("bf16", None if is_auto else given.on("bf16")),
        ("bf16", given.on("bfloat16")),
        ("fp16", given.on("fp16")),
        ("auto", Claim("auto", "bf16", "auto", file.name, file.name) if is_auto else None),
        ("fp16", given.on("float16")),
        ("fp32", given.on("float32")),
    ]
    on = [(precision, claim) for precision, claim in wishes if claim]
    chosen = on[0][0] if on else "fp32"
    for precision, claim in on:
        if precision == chosen != "auto":
            ledger.claim("train.precision", claim.giving(precision))
        elif precision not in (chosen, "auto"):
            ledger.set_aside(claim, f"{on[0][1].said}, which wins there too", warns=chosen == "auto")
    for precision, off in (("bf16", bf16), ("fp16", fp16)) if not on or chosen == "auto" else ():
        if off and off.value is False:
            ledger.claim(precision, off)
            ledger.record(off, "translated", "train.precision")
    if not on:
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
    splits = (given["tensor_parallel_size"], given.first("context_parallel_size", "sequence_parallel_degree"))
    for fact, ranks in zip(SHARING, splits, strict=True):
        if ranks and ranks.value > 1:
            ledger.claim(fact, ranks)
        else:
            ledger.set_aside(ranks, NOTHING)
    if (shards := given["dp_shard_size"]) and given.value("dp_replicate_size", 1) > 1:
        ledger.claim(GROUP, shards)
    else:
        ledger.set_aside(shards, "weights that are sharded are sharded across all ranks")


def _trackers(given: Given) -> None:
    for tracker, enabling in (("wandb", "wandb_project"), ("mlflow", "mlflow_experiment_name")):
        on = given.on(f"use_{tracker}") or given[enabling]
        if on and (tracker != "wandb" or given.value("wandb_mode") != "disabled"):
            given.ledger.claim(f"track.{tracker}", on.giving({}))
            names = set(given.under(f"{tracker}_"))
            if "mode" in names and (mode := given["wandb_mode"]):
                names.remove("mode")
                is_offline = mode.value in ("offline", "dryrun")
                given.ledger.claim("track.wandb.mode", mode.giving("offline" if is_offline else "online"))
            given.pass_on(*(f"{tracker}_{name}" for name in sorted(names)))
        else:
            for claim in given.under(f"{tracker}_").values():
                given.ledger.set_aside(claim, f"{tracker} is not turned on")
