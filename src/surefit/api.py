"""The functions that `surefit` exports."""

from collections.abc import Sequence
from functools import partial

from surefit.commands.load_config import pipeline_of, read_draft, refusal_recorded, validated_config
from surefit.config import ConfigSource
from surefit.core.events import Emit
from surefit.core.terminal import Terminal
from surefit.launcher.run_job import Callback, run_job
from surefit.launcher.topology import initial_placement
from surefit.training.job import Job
from surefit.training.run_folder import RunFolder
from surefit.training.summary import Plan, Summary


def train(config: ConfigSource, callbacks: Callback | Sequence[Callback] = ()) -> Summary:
    """Train the model that a config describes, or resume its run, and export it.

    `config` is a path, a dict or a `Config`. A path or a dict may also be an axolotl or ChatLLaMA config.
    In a dict, a data source may be a `datasets.Dataset`. With `stages`, the result is that of the last stage.

    Each callback is called in this process with every `Note`, `Started`, `Stepped`, `Evaluated` and `Saved`.
    If one raises, the run saves and stops, and that exception is raised here.
    A run that cannot start or continue raises a `Diagnosis`. After Ctrl-C or SIGTERM the run is saved and
    `KeyboardInterrupt` is raised.
    """
    with Terminal() as terminal:
        return train_with(config, (), terminal, callbacks=[callbacks] if callable(callbacks) else list(callbacks))


def check(config: ConfigSource) -> Plan:
    """Do everything that `train` does before its first step, and return the plan. No files are left behind.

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
    """Do what `train` does, with command-line overrides and a listener. `stage` is the --type of a ChatLLaMA config."""
    run = partial(run_job, emit=emit, callbacks=callbacks)
    draft, overrides = read_draft(source, overrides, stage, emit)
    with refusal_recorded(draft, emit):
        pipeline = pipeline_of(draft, overrides, emit)
    if pipeline:
        config, result = pipeline.train(run, is_main=initial_placement(pipeline.first).rank == 0)
    else:
        with validated_config(draft, emit) as config:
            result = run(Job(config))
    return Summary(result.status, result.step, RunFolder(config.output).path, result.eval_loss)


def check_with(source: ConfigSource, overrides: Sequence[str], emit: Emit, stage: str | None = None) -> Plan:
    draft, overrides = read_draft(source, overrides, stage, emit)
    with refusal_recorded(draft, emit):
        if pipeline := pipeline_of(draft, overrides, emit):
            pipeline.check_all_stages()
    with validated_config(pipeline.next_stage() if pipeline else draft, emit) as config:
        folder = RunFolder(config.output)
        created = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
        result = run_job(Job(config, check_only=True), emit)
    if initial_placement(config).rank == 0:
        folder.clean_up_after_check(created)
        if pipeline:
            pipeline.folder.clean_up_after_check([])
    assert result.plan
    return Plan(**result.plan)
