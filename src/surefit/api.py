"""The functions that `surefit` exports."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from surefit.checks.environment import early_faults
from surefit.compat import OURS, convert, tool_of
from surefit.config import Config, ConfigSource, Draft
from surefit.config.stages import has_stages, is_outer, split
from surefit.diagnoses import Diagnosis, combined, describe
from surefit.events import Emit, Note
from surefit.events.gate import Gate
from surefit.events.pulse import pulse
from surefit.events.terminal import Terminal
from surefit.ranks.placement import launched, launched_rank
from surefit.supervisor.launching import local_processes, own_place
from surefit.supervisor.supervising import Supervisor
from surefit.training.ending import Ending
from surefit.training.folder import RunFolder
from surefit.training.interrupts import Interrupts
from surefit.training.job import Job
from surefit.training.pipeline import Pipeline
from surefit.training.summary import Plan, Summary
from surefit.training.tracking import tracked


def train(config: ConfigSource) -> Summary:
    """Trains the model that a config describes, or resumes its run, and exports it.

    `config` is a path, a dict, or a `Config`; the first two may also be axolotl's or ChatLLaMA's.
    With `stages`, the result is the last stage's.
    A run that cannot start or go on raises a `Diagnosis`. After Ctrl-C or SIGTERM the run is saved and
    `KeyboardInterrupt` is raised.
    """
    with Terminal() as terminal:
        return train_with(config, (), terminal)


def check(config: ConfigSource) -> Plan:
    """Does everything that `train` does before its first step, and returns the plan. It leaves no files.

    A run that would not start raises the `Diagnosis` that `train` would.
    """
    with Terminal() as terminal:
        return check_with(config, (), terminal)


def train_with(source: ConfigSource, overrides: Sequence[str], emit: Emit, stage: str | None = None) -> Summary:
    """`stage` is the --type of a ChatLLaMA config."""
    draft, overrides = _draft(source, overrides, stage, emit)
    with _refusal_left(draft, emit):
        pipeline = _pipeline(draft, overrides, emit)
    if pipeline:
        config, ending = pipeline.train(partial(_run, emit=emit), leads=own_place(pipeline.first).rank == 0)
    else:
        with _reading(draft, emit) as config:
            ending = _run(Job(config), emit)
    return Summary(ending.status, ending.step, RunFolder(config.output).path, ending.eval_loss)


def check_with(source: ConfigSource, overrides: Sequence[str], emit: Emit, stage: str | None = None) -> Plan:
    draft, overrides = _draft(source, overrides, stage, emit)
    with _refusal_left(draft, emit):
        if pipeline := _pipeline(draft, overrides, emit):
            pipeline.look_ahead()
    with _reading(pipeline.next_stage() if pipeline else draft, emit) as config:
        folder = RunFolder(config.output)
        made = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
        ending = _run(Job(config, check_only=True), emit)
    if own_place(config).rank == 0:
        folder.forget_check(made)
        if pipeline:
            pipeline.folder.forget_check([])
    assert ending.plan
    return Plan(**ending.plan)


def read_config(
    source: ConfigSource, overrides: Sequence[str], emit: Emit, to_run: bool = True, stage: str | None = None
) -> Config:
    """Unless it is `to_run`, this machine need not be able to run it."""
    draft, overrides = _draft(source, overrides, stage, emit, leaves_refusal=False)
    pipeline = _pipeline(draft, overrides, emit)
    return _examined(pipeline.next_stage() if pipeline else draft, emit, to_run)


def _draft(
    source: ConfigSource, overrides: Sequence[str], stage: str | None, emit: Emit, leaves_refusal: bool = True
) -> tuple[Draft, Sequence[str]]:
    """In our keys. Where there are stages, they take the overrides that are theirs later, and those are returned."""
    file = Draft.read(source)
    if tool_of(file) == OURS and not stage:
        whole = file.overridden(list(filter(is_outer, overrides)))
        inner = [each for each in overrides if not is_outer(each)]
        return (whole, inner) if has_stages(whole) else (whole.overridden(inner), [])
    converted = convert(file, overrides, stage)
    with _refusal_left(converted.draft, emit) if leaves_refusal else nullcontext():
        converted.announce(_once(emit))
        if converted.faults:
            mistakes = (ledger.draft.examine()[1] for ledger in converted.ledgers.values())
            raise combined([*converted.faults, *filter(None, mistakes)])
    return converted.draft, []


def _once(emit: Emit) -> Emit:
    """For what every one of a launcher's ranks would say alike."""
    return lambda event: None if launched_rank() else emit(event)


def _pipeline(draft: Draft, overrides: Sequence[str], emit: Emit) -> Pipeline | None:
    if not has_stages(draft):
        return None
    stages = split(draft, overrides)
    return Pipeline(draft.values["output"], stages, _examined, _once(emit))


def _examined(draft: Draft, emit: Emit, to_run: bool = True) -> Config:
    """Raises all that is wrong at once."""
    foreign: list[Diagnosis] = []
    if draft.at(("parallel", "deepspeed_config")) or draft.at(("parallel", "accelerate_config")):
        merged = convert(draft)
        merged.announce(_once(emit))
        draft.values, draft.places, foreign = merged.draft.values, merged.draft.places, merged.faults
    config, mistakes = draft.examine()
    faults = [*filter(None, [mistakes]), *foreign, *(early_faults(config, draft) if to_run else ())]
    Gate([] if mistakes else config.checks.warn, emit).fail(*faults)
    return config


@contextmanager
def _reading(draft: Draft, emit: Emit) -> Iterator[Config]:
    """A diagnosis that ends the block is told where its key was written."""
    with _refusal_left(draft, emit):
        config = _examined(draft, emit)
        launched(config.parallel)
    try:
        yield config
    except Diagnosis as diagnosis:
        draft.locate(diagnosis)
        raise


def _run(job: Job, emit: Emit) -> Ending:
    with tracked(job.config, emit) if own_place(job.config).rank == 0 else nullcontext(emit) as heard:
        return Supervisor(job, heard).run() if _needs_ranks(job.config) else _train_here(job, heard)


def _needs_ranks(config: Config) -> bool:
    parallel = config.parallel
    if launched(parallel) or config.watchdog.enabled or parallel.named_engine not in ("auto", "single"):
        return True
    return bool(parallel.machines > 1 or parallel.rendezvous or local_processes(config) > 1)


def _train_here(job: Job, emit: Emit) -> Ending:
    folder, interrupts = RunFolder(job.config.output), Interrupts(emit)
    pulse.reset()
    with folder.claimed(), interrupts.handled():
        try:
            with interrupts.deferred():  # an import that is cut short fails in odd ways
                from surefit.ranks.world import ALONE
                from surefit.training.run import Run

            return Run(job, ALONE, interrupts, emit).train()
        except (Exception, KeyboardInterrupt) as error:
            folder.record_failure(Ending.of(error), emit)
            if isinstance(error, Diagnosis):
                error.during_training = pulse.begun
            raise


@contextmanager
def _refusal_left(draft: Draft, emit: Emit) -> Iterator[None]:
    try:
        yield
    except Diagnosis as diagnosis:
        _leave_refusal(draft.values.get("output"), diagnosis, emit)
        raise


def _leave_refusal(output: object, diagnosis: Diagnosis, emit: Emit) -> None:
    if not output or not isinstance(output, str | os.PathLike) or diagnosis.code == "cannot-write":
        return
    folder = RunFolder(os.fspath(output))
    try:
        with folder.claimed(patience=0.5):  # a launcher's other ranks are leaving the same refusal
            folder.record_failure(Ending.refusal(diagnosis), emit)
    except Diagnosis as also:
        emit(Note(also.message, warning=True))
    except (OSError, ValueError) as also:  # the output's name may be among the mistakes
        emit(Note(f"the refusal is not written: {describe(also)}", warning=True))
