"""The last of a run's checks, and the plan that comes of them."""

import copy
import math
from functools import partial
from pathlib import Path

from surefit.checkpoints.store import Checkpoint
from surefit.checks.disk import lack_of_room
from surefit.checks.guards import Guards
from surefit.checks.rehearsal import Rehearsal, Rehearsed, micro_batch_of
from surefit.data.corpus import Corpus
from surefit.data.examples import Example
from surefit.events.gate import Gate
from surefit.training.assembling import Assembled
from surefit.training.exporting import write_model
from surefit.training.folder import RunFolder
from surefit.training.progress import SECONDS_BETWEEN_SAVES
from surefit.training.summary import Plan


def rehearse(run: Assembled, corpus: Corpus, guards: Guards, gate: Gate, folder: RunFolder) -> Rehearsed:
    longest = corpus.steps.extent().longest
    held_out = [part.table[part.positions[part.table.tokens[part.positions].argmax()]] for part in corpus.held_out]
    held_out = [example for example in held_out if example.tokens > longest.tokens]

    def export(path: Path, checkpoint: Checkpoint) -> None:
        write_model(path, run.config, copy.deepcopy(run.blank), checkpoint, corpus, run.engine.site)

    rehearsal = Rehearsal(run.config, run.model, run.engine, run.objective, guards, gate, folder.rehearsal)
    # Copies of the longest example would share all of their tokens, and be no burden.
    shares, run.model.shares, run.budget.shares = run.model.shares, False, False
    rehearsed = rehearsal.run(_heaviest(run, longest), held_out, export)
    run.model.shares = run.budget.shares = shares
    return rehearsed


def plan_of(run: Assembled, corpus: Corpus, step: int, rehearsed: Rehearsed | None, saved: int) -> Plan:
    """For the steps after this one, with this many checkpoints there already."""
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
    if not rehearsed or not seconds:
        return plan()
    train = config.train
    saves = math.ceil((total - step) / int(train.save_every) if train.save_every else seconds / SECONDS_BETWEEN_SAVES)
    saves += (total - step) // int(train.eval_every) if train.keep_best and train.eval_every else 0
    # The newest is written before the oldest goes.
    most = min(saves, max(1, train.keep_checkpoints + bool(train.keep_best) + 1 - saved))
    return plan(seconds, peak, most * rehearsed.checkpoint_bytes + rehearsed.export_bytes)


def check_room(plan: Plan, run: Assembled, folder: RunFolder, gate: Gate) -> None:
    world = run.engine.site.world
    needed = world.gather("the room that is needed", plan.disk or 0)[0]
    gate.fail(*lack_of_room(folder.path, needed, "this run's checkpoints and model", world))


def _heaviest(run: Assembled, longest: Example) -> list[Example]:
    config, load, ranks = run.config, run.settled.load, run.settled.machine.ranks
    tokens = max(load.longest, min(run.budget.tokens, load.share(config, ranks)))
    batch = micro_batch_of(tokens, longest, config)
    # From a step's second micro-batch on, the gradients of the whole model lie beside the activations.
    return batch * (2 if not config.adapter and load.share(config, ranks) > tokens else 1)
