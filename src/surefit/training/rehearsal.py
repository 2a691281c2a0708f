"""The last of a run's checks, and the plan that comes of them."""

import copy
from functools import partial
from pathlib import Path

from surefit.checkpoint.export import confirm_rehearsed
from surefit.checkpoint.store import Checkpoint
from surefit.checks.disk import bytes_in, lack_of_room
from surefit.checks.guards import Guards
from surefit.checks.rehearsal import Rehearsal, Rehearsed, micro_batch_of
from surefit.config import Config
from surefit.core.reporter import Reporter
from surefit.data.corpus import Corpus
from surefit.data.examples import Example
from surefit.training.export import write_model
from surefit.training.run_folder import RunFolder
from surefit.training.summary import Plan
from surefit.training.train_state import SECONDS_BETWEEN_SAVES
from surefit.training.trainer import Assembled


def rehearse(run: Assembled, corpus: Corpus, guards: Guards, reporter: Reporter, folder: RunFolder) -> Rehearsed:
    longest = corpus.steps.extent().longest
    held_out = [part.table[part.positions[part.table.tokens[part.positions].argmax()]] for part in corpus.held_out]
    held_out = [example for example in held_out if example.tokens > longest.tokens]

    def export(path: Path, checkpoint: Checkpoint) -> list[str]:
        write_model(path, run.config, copy.deepcopy(run.blank), checkpoint, corpus, run.engine.site)
        tokenizer = corpus.tokenizer_for_export()
        return confirm_rehearsed(path, run.config.model, run.blank.network, tokenizer, checkpoint.weights())

    rehearsal = Rehearsal(run.config, run.model, run.engine, run.objective, guards, reporter, folder.rehearsal)
    # Copies of the longest example would share all of their tokens, and be no burden.
    shares, run.model.shares, run.budget.shares = run.model.shares, False, False
    rehearsed = rehearsal.run(_heaviest(run, longest), held_out, export)
    run.model.shares = run.budget.shares = shares
    return rehearsed


def plan_of(run: Assembled, corpus: Corpus, step: int, rehearsed: Rehearsed | None, saved: list[Path]) -> Plan:
    """Plan the steps after this one. `saved` are the folders of the checkpoints up to it."""
    config, total, machine = run.config, corpus.steps.total, run.settled.machine
    answers, new_tokens = config.objective.sampled
    tokens = answers * (corpus.steps.extent().tokens * (total - step) // total)
    tokens += answers * new_tokens * (config.train.batch_size or 0) * (total - step)  # if no answer ends early
    seconds = tokens / rehearsed.tokens_per_second if rehearsed else None
    layout = (
        f"{config.train.device} in {config.train.precision}, {'packed' if run.model.packed else 'padded'} "
        f"micro-batches of {run.budget.tokens:,} tokens"
    ) + ", activations recomputed" * run.model.recomputes
    peak = max(run.engine.site.world.gather("the peak memory", run.model.hardware.peak_memory))
    plan = partial(Plan, total - step, tokens, layout, run.footprint.device, run.footprint.host, machine.device_memory)
    sizes = run.engine.site.world.gather("the checkpoints' sizes", [bytes_in(folder) for folder in saved])[0]
    if rehearsed and seconds:
        room = _room_for_checkpoints(config, step, total, seconds, rehearsed.checkpoint_bytes, sizes)
        return plan(seconds, peak, room + rehearsed.export_bytes)
    if not sizes:
        return plan()
    exported = run.model.trainable().keys() if config.adapter else dict(run.blank.network.named_parameters())
    model_bytes = sum(run.blank.network.get_parameter(name).nbytes for name in exported)
    return plan(disk=_room_for_checkpoints(config, step, total, None, 0, sizes) + model_bytes)


def _room_for_checkpoints(
    config: Config, step: int, total: int, seconds: float | None, rehearsed_bytes: int, saved_bytes: list[int]
) -> int:
    """Return the most bytes that the steps after this one add to those of the checkpoints that are saved already."""
    train, each = config.train, max([rehearsed_bytes, *saved_bytes])
    periods = [int(every) for every in (train.save_every, train.keep_best and train.eval_every) if every]
    saves = len({total, *(due for every in periods for due in range(0, total, every) if due > step)} - {step})
    kept = train.keep_checkpoints + bool(train.keep_best)
    if not train.save_every and step < total:
        saves += int(seconds // SECONDS_BETWEEN_SAVES) if seconds else kept
    # Each is written before the oldest goes.
    sizes, most = list(saved_bytes), 0
    for _ in range(min(saves, kept + 1)):
        most = max(most, sum(sizes) + each - sum(saved_bytes))
        sizes = [*sizes, each][-kept:]
    return most


def check_room(plan: Plan, run: Assembled, folder: RunFolder, reporter: Reporter) -> None:
    world = run.engine.site.world
    needed = world.gather("the room that is needed", plan.disk or 0)[0]
    reporter.fail(*lack_of_room(folder.path, needed, "this run's checkpoints and model", world))


def _heaviest(run: Assembled, longest: Example) -> list[Example]:
    config, load, ranks = run.config, run.settled.load, run.settled.machine.ranks
    tokens = max(load.longest, min(run.budget.tokens, load.share(config, ranks)))
    batch = micro_batch_of(tokens, longest, config)
    # From a step's second micro-batch on, the gradients of the whole model lie beside the activations.
    return batch * (2 if not config.adapter and load.share(config, ranks) > tokens else 1)
