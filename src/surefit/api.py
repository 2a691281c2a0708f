"""The functions that `surefit` exports."""

import os
from collections.abc import Sequence

from surefit.config import Config, ConfigSource, Draft
from surefit.config.layouts import refuse_unfit_layout
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note
from surefit.events.pulse import pulse
from surefit.events.terminal import Terminal
from surefit.ranks.placement import launched
from surefit.supervisor.launching import local_processes
from surefit.supervisor.supervising import Supervisor
from surefit.training.ending import Ending
from surefit.training.folder import RunFolder
from surefit.training.interrupts import Interrupts
from surefit.training.job import Job
from surefit.training.summary import Summary


def train(config: ConfigSource) -> Summary:
    """Trains the model that a config describes, or resumes its run, and exports it.

    `config` is the path of a YAML file, a dict, or a `Config`. A run that cannot start or go on raises a
    `Diagnosis`. After Ctrl-C or SIGTERM the run is saved and `KeyboardInterrupt` is raised.
    """
    with Terminal() as terminal:
        return train_with(config, (), terminal)


def train_with(source: ConfigSource, overrides: Sequence[str], emit: Emit) -> Summary:
    draft = Draft.read(source, overrides)
    try:
        config = draft.validate()
        refuse_unfit_layout(config)
        needs_ranks = _needs_ranks(config)
    except Diagnosis as diagnosis:
        _leave_refusal(draft.values.get("output"), diagnosis, emit)
        raise
    ending = Supervisor(Job(config), emit).run() if needs_ranks else _train_here(config, emit)
    return Summary(ending.status, ending.step, RunFolder(config.output).path, ending.eval_loss)


def _needs_ranks(config: Config) -> bool:
    parallel = config.parallel
    if launched(parallel) or config.watchdog.enabled or parallel.named_engine not in ("auto", "single"):
        return True
    return bool(parallel.machines > 1 or parallel.rendezvous or local_processes(config) > 1)


def _train_here(config: Config, emit: Emit) -> Ending:
    folder, interrupts = RunFolder(config.output), Interrupts(emit)
    pulse.reset()
    with folder.claimed(), interrupts.handled():
        try:
            with interrupts.deferred():  # an import that is cut short fails in odd ways
                from surefit.ranks.world import ALONE
                from surefit.training.run import Run

            return Run(Job(config), ALONE, interrupts, emit).train()
        except (Exception, KeyboardInterrupt) as error:
            folder.record_failure(Ending.of(error), emit)
            if isinstance(error, Diagnosis):
                error.during_training = pulse.begun
            raise


def _leave_refusal(output: object, diagnosis: Diagnosis, emit: Emit) -> None:
    if not output or not isinstance(output, str | os.PathLike):
        return
    folder = RunFolder(os.fspath(output))
    try:
        with folder.claimed(patience=0.5):  # a launcher's other ranks are leaving the same refusal
            folder.record_failure(Ending.refusal(diagnosis), emit)
    except Diagnosis as also:
        emit(Note(also.message, warning=True))
