"""Runs one job, here or on ranks, with all its listeners."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack

from surefit.api.callbacks import Callback, called_back
from surefit.config import Config
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note, to_all
from surefit.events.pulse import pulse
from surefit.ranks.placement import Placement, launched
from surefit.supervisor.launching import Launch, local_processes, own_place
from surefit.supervisor.supervising import Supervisor
from surefit.supervisor.watching import Watch
from surefit.training.ending import Ending
from surefit.training.folder import RunFolder
from surefit.training.interrupts import Interrupts
from surefit.training.job import Ahead, Job
from surefit.training.journal import Journal
from surefit.training.tracking import tracked


def run_job(job: Job, emit: Emit, callbacks: Sequence[Callback] = ()) -> Ending:
    config, interrupts = job.config, Interrupts(emit)
    with ExitStack() as listeners:
        if own_place(config).rank == 0:
            emit = to_all(emit, Journal(RunFolder(config.output).events_file, emit))
            emit = to_all(emit, listeners.enter_context(called_back(callbacks, interrupts.ask_to_stop)))
            emit = listeners.enter_context(tracked(config, emit))
        if _needs_ranks(config):
            return Supervisor(job, emit, interrupts=interrupts).run()
        return _train_here(job, interrupts, emit)


def check_ahead(config: Config, ahead: Ahead, emit: Emit) -> Config:
    """A later stage's transform or reward can hang as the first stage's can, so its check is watched too."""
    if not config.watchdog.enabled:
        from surefit.training.later_stages import check_stage

        return check_stage(config, ahead)
    interrupts = Interrupts(emit)
    with interrupts.handled(), interrupts.noted():
        ending = Watch(Job(config, ahead=ahead), Launch([Placement()]), None, interrupts, emit).run("0")
    if ending.status != "done":
        raise ending.error()
    return Config.model_validate(ending.config, context="conflicts later")


def _needs_ranks(config: Config) -> bool:
    parallel = config.parallel
    if launched(parallel) or config.watchdog.enabled or parallel.needs_group:
        return True
    return bool(parallel.machines > 1 or parallel.rendezvous or local_processes(config) > 1)


def _train_here(job: Job, interrupts: Interrupts, emit: Emit) -> Ending:
    folder = RunFolder(job.config.output)
    pulse.reset()
    with folder.claimed(), interrupts.handled():
        try:
            with interrupts.deferred():  # an import that is cut short fails in odd ways
                from surefit.ranks.world import ALONE
                from surefit.training.run import Run

            while True:
                try:
                    return Run(job, ALONE, interrupts, emit).train()
                except Diagnosis as diagnosis:
                    if not diagnosis.remedy:
                        raise
                    emit(Note(diagnosis.restart_note, warning=True))
                    job = job.with_remedy(diagnosis.remedy)
                gc.collect()  # the model, before it is loaded again
                pulse.reset()
        except (Exception, KeyboardInterrupt) as error:
            folder.record_failure(Ending.of(error), emit)
            if isinstance(error, Diagnosis):
                error.during_training = pulse.begun
            raise
