"""The functions that `surefit` exports."""

from collections.abc import Sequence
from functools import partial

from surefit.commands.load_config import draft_of, located, pipeline_of, refusal_left
from surefit.config import ConfigSource
from surefit.core.events import Emit
from surefit.core.terminal import Terminal
from surefit.launcher.callbacks import Callback
from surefit.launcher.run_job import run_job
from surefit.launcher.topology import own_place
from surefit.training.job import Job
from surefit.training.run_folder import RunFolder
from surefit.training.summary import Plan, Summary


def train(config: ConfigSource, callbacks: Callback | Sequence[Callback] = ()) -> Summary:
    """Trains the model that a config describes, or resumes its run, and exports it.

    `config` is a path, a dict, or a `Config`; the first two may also be axolotl's or ChatLLaMA's.
    In a dict, a source of data may be a `datasets.Dataset`. With `stages`, the result is the last stage's.

    Each callback is called in this process with every `Note`, `Started`, `Stepped`, `Evaluated` and `Saved`.
    If one raises, the run saves and stops, and that exception is raised here.
    A run that cannot start or go on raises a `Diagnosis`. After Ctrl-C or SIGTERM the run is saved and
    `KeyboardInterrupt` is raised.
    """
    with Terminal() as terminal:
        return train_with(config, (), terminal, callbacks=[callbacks] if callable(callbacks) else list(callbacks))


def check(config: ConfigSource) -> Plan:
    """Does everything that `train` does before its first step, and returns the plan. It leaves no files.

    A run that would not start raises the `Diagnosis` that `train` would.
    """
    with Terminal() as terminal:
        return check_with(config, (), terminal)


def train_with(
    source: ConfigSource,
    overrides: Sequence[str],
    emit: Emit,
    stage: str | None = None,
    callbacks: Sequence[Callback] = (),
) -> Summary:
    """`stage` is the --type of a ChatLLaMA config."""
    run = partial(run_job, emit=emit, callbacks=callbacks)
    draft, overrides = draft_of(source, overrides, stage, emit)
    with refusal_left(draft, emit):
        pipeline = pipeline_of(draft, overrides, emit)
    if pipeline:
        config, ending = pipeline.train(run, is_main=own_place(pipeline.first).rank == 0)
    else:
        with located(draft, emit) as config:
            ending = run(Job(config))
    return Summary(ending.status, ending.step, RunFolder(config.output).path, ending.eval_loss)


def check_with(source: ConfigSource, overrides: Sequence[str], emit: Emit, stage: str | None = None) -> Plan:
    draft, overrides = draft_of(source, overrides, stage, emit)
    with refusal_left(draft, emit):
        if pipeline := pipeline_of(draft, overrides, emit):
            pipeline.look_ahead()
    with located(pipeline.next_stage() if pipeline else draft, emit) as config:
        folder = RunFolder(config.output)
        made = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
        ending = run_job(Job(config, check_only=True), emit)
    if own_place(config).rank == 0:
        folder.forget_check(made)
        if pipeline:
            pipeline.folder.forget_check([])
    assert ending.plan
    return Plan(**ending.plan)
