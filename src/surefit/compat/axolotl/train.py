"""Translates axolotl's keys for the batch, precision, evaluation, saving, parallelism and trackers."""

from collections.abc import Sequence

from surefit.compat import deepspeed, fsdp
from surefit.compat.axolotl.optimizer import translate_optimizer, translate_schedule
from surefit.compat.batch_size import ACCUMULATION, MICRO_BATCH, SHARING
from surefit.compat.key_reader import KeyReader
from surefit.compat.key_rules import Translated
from surefit.compat.merger import IS_OFF, Setting, comparable
from surefit.compat.parallel import FSDP_OFFLOAD, GROUP, SHARDING
from surefit.config import Draft
from surefit.config.intervals import epochs, share


def translate(reader: KeyReader, file: Draft, overrides: Sequence[str]) -> None:
    merger = reader.merger
    for key, value in {"output": "./model-out", "train.seed": 42, MICRO_BATCH: 1}.items():
        merger.set_default(key, value, "axolotl")
    if (steps := reader["max_steps"]) and steps.value > 0:
        reader.forward("max_steps")
        reader.ignore("max_steps is given", "num_epochs")
    else:
        reader.forward("num_epochs")
    if (batch := reader["batch_size"]) and batch.value % merger.value(MICRO_BATCH, 1):
        merger.conflict("train.batch_size", batch, merger.settings_for(MICRO_BATCH)[0])
    elif batch:  # This is the batch of one rank.
        count = batch.value // merger.value(MICRO_BATCH, 1)
        merger.add(ACCUMULATION, batch._replace(value=count, written=count, name="batch_size / micro_batch_size"))
    _precision(reader, file)
    config = merger.draft.overridden(overrides).examine()[0]  # Overrides may change the run's length and its rate.
    translate_optimizer(reader, config.rate)
    translate_schedule(reader, config)
    if (kept := reader["save_total_limit"]) and kept.value >= 1:
        merger.add("train.keep_checkpoints", kept.with_value(int(kept.value)))
    else:
        merger.ignore(kept, IS_OFF)
    merger.add("train.save_every", _cadence(reader, "saves_per_epoch", "save_steps", reader["save_strategy"]))
    _layout(reader, file)
    _trackers(reader)


def translate_evaluation(reader: KeyReader) -> None:
    """This runs after the overrides, which may add or remove the held-out data."""
    merger = reader.merger
    if not (merger.value("data.eval") or merger.value("data.eval_share")):
        reader.ignore("there is no held-out data", "eval", "early_stopping", "load_best")
        return
    strategy = reader.first("eval_strategy", "evaluation_strategy")
    merger.add("train.eval_every", _cadence(reader, "evals_per_epoch", "eval_steps", strategy))
    if reader.value("rl"):  # axolotl's RL trainers neither stop early nor keep the best model.
        return
    if reader.enabled("early_stopping_patience"):
        reader.forward("early_stopping_patience")
    if (best := reader.enabled("load_best_model_at_end")) and _saves_where_it_evaluates(reader):
        merger.add("train.keep_best", best)
    elif best:
        reason = "axolotl keeps the last step unless save_steps is a multiple of eval_steps; see train.keep_best"
        merger.ignore(best, reason, warns=True)


def _saves_where_it_evaluates(reader: KeyReader) -> bool:
    """This follows axolotl's arithmetic, which turns a count per epoch into a share of the run."""
    count, steps = comparable(reader.merger.value("train.epochs", 1)), []
    for per_epoch, in_steps in (("saves_per_epoch", "save_steps"), ("evals_per_epoch", "eval_steps")):
        times = reader.value(per_epoch, 0) * (count if isinstance(count, float) else 1)
        steps.append(1 / times if times > 1 else reader.value(in_steps))
    return all(steps) and steps[0] % steps[1] == 0


def _cadence(reader: KeyReader, per_epoch: str, in_steps: str, strategy: Setting | None) -> Setting | None:
    if count := reader.enabled(per_epoch):
        reader.ignore(f"{per_epoch} is given", in_steps)
        return count.with_value(epochs(1 / count.value))
    if steps := reader.enabled(in_steps):
        return steps.with_value(share(steps.value) if steps.value < 1 else steps.value)
    if strategy and strategy.value == "epoch":
        return strategy.with_value(epochs(1))
    reader.merger.ignore(strategy, "the last step is always evaluated and saved, and other saves are timed")
    return None


def _precision(reader: KeyReader, file: Draft) -> None:
    """In axolotl bf16 is `auto` unless it is written, and `auto` wins over float16 and float32, but not over fp16."""
    merger, bf16, fp16 = reader.merger, reader["bf16"], reader["fp16"]
    is_auto = bf16.value == "auto" if bf16 else "bf16" not in file.values
    requests = [
        ("bf16", None if is_auto else reader.enabled("bf16")),
        ("bf16", reader.enabled("bfloat16")),
        ("fp16", reader.enabled("fp16")),
        ("auto", Setting("auto", "bf16", "auto", file.name, file.name) if is_auto else None),
        ("fp16", reader.enabled("float16")),
        ("fp32", reader.enabled("float32")),
    ]
    on = [(precision, setting) for precision, setting in requests if setting]
    chosen = on[0][0] if on else "fp32"
    for precision, setting in on:
        if precision == chosen != "auto":
            merger.add("train.precision", setting.with_value(precision))
        elif precision not in (chosen, "auto"):
            merger.ignore(setting, f"{on[0][1].as_written}, which wins in axolotl too", warns=chosen == "auto")
    for precision, off in (("bf16", bf16), ("fp16", fp16)) if not on or chosen == "auto" else ():
        if off and off.value is False:
            merger.add(precision, off)
            merger.record(off, "translated", "train.precision")
    if not on:
        merger.set_default("train.precision", "fp32", "axolotl")


def _layout(reader: KeyReader, file: Draft) -> None:
    merger = reader.merger
    if (named := reader.enabled("deepspeed")) and isinstance(named.value, dict):
        deepspeed.translate(file, merger, ("deepspeed",), named.value)
    elif named:
        merger.add_file("parallel.deepspeed_config", named)
    if (options := reader.enabled("fsdp")) and isinstance(options.value, list):
        for word in options.value:
            if word == "offload":
                merger.add(FSDP_OFFLOAD, options.with_value(True))
            elif word != "auto_wrap":
                reader.apply(Translated("parallel.engine", fsdp.STRATEGIES), options.with_value(word))
    sections = (
        outcome.setting for outcome in merger.outcomes.values() if outcome.setting.name.startswith("fsdp_config.")
    )
    if (sharded := options or next(sections, None)) and merger.value(SHARDING) != "ddp":
        merger.add(SHARDING, sharded.with_value("fsdp"))
        if options:
            merger.record(options, "translated", "parallel.engine")
    splits = (reader["tensor_parallel_size"], reader.first("context_parallel_size", "sequence_parallel_degree"))
    for key, ranks in zip(SHARING, splits, strict=True):
        if ranks and ranks.value > 1:
            merger.add(key, ranks)
        else:
            merger.ignore(ranks, IS_OFF)
    if (shards := reader["dp_shard_size"]) and reader.value("dp_replicate_size", 1) > 1:
        merger.add(GROUP, shards)
    else:
        merger.ignore(shards, "without replicas, weights are sharded across all ranks")


def _trackers(reader: KeyReader) -> None:
    for tracker, enabling in (("wandb", "wandb_project"), ("mlflow", "mlflow_experiment_name")):
        on = reader.enabled(f"use_{tracker}") or reader[enabling]
        if on and (tracker != "wandb" or reader.value("wandb_mode") != "disabled"):
            reader.merger.add(f"track.{tracker}", on.with_value({}))
            names = set(reader.with_prefix(f"{tracker}_"))
            if "mode" in names and (mode := reader["wandb_mode"]):
                names.remove("mode")
                is_offline = mode.value in ("offline", "dryrun")
                reader.merger.add("track.wandb.mode", mode.with_value("offline" if is_offline else "online"))
            reader.forward(*(f"{tracker}_{name}" for name in sorted(names)))
        else:
            for setting in reader.with_prefix(f"{tracker}_").values():
                reader.merger.ignore(setting, f"{tracker} is not turned on")
