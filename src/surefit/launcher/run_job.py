"""Runs one job, here or on ranks, with all its listeners."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack

from surefit.config import Config
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note, to_all
from surefit.core.liveness import liveness
from surefit.distributed.engines.specs import engine_spec
from surefit.distributed.placement import Placement, launched
from surefit.launcher.callbacks import Callback, called_back
from surefit.launcher.supervisor import Supervisor
from surefit.launcher.topology import Launch, local_processes, own_place
from surefit.launcher.watchdog import Watch
from surefit.training.event_log import EventLog
from surefit.training.job import Job, StageLookahead
from surefit.training.result import RunResult
from surefit.training.run_folder import RunFolder
from surefit.training.signals import SignalHandler
from surefit.training.trackers import tracked


def run_job(job: Job, emit: Emit, callbacks: Sequence[Callback] = ()) -> RunResult:
    config, interrupts = job.config, SignalHandler(emit)
    with ExitStack() as listeners:
        if own_place(config).rank == 0:
            emit = to_all(emit, EventLog(RunFolder(config.output).events_file, emit))
            emit = to_all(emit, listeners.enter_context(called_back(callbacks, interrupts.ask_to_stop)))
            emit = listeners.enter_context(tracked(config, emit))
        if _needs_ranks(config):
            return Supervisor(job, emit, interrupts=interrupts).run()
        return _train_here(job, interrupts, emit)


def check_ahead(config: Config, ahead: StageLookahead, emit: Emit) -> Config:
    """A later stage's transform or reward can hang as the first stage's can, so its check is watched too."""
    if not config.watchdog.enabled:
        from surefit.training.stage_preflight import check_stage

        return check_stage(config, ahead)
    interrupts = SignalHandler(emit)
    with interrupts.handled(), interrupts.noted():
        ending = Watch(Job(config, ahead=ahead), Launch([Placement()]), None, interrupts, emit).run("0")
    if ending.status != "done":
        raise ending.error()
    return Config.model_validate(ending.config, context="conflicts later")


def _needs_ranks(config: Config) -> bool:
    parallel = config.parallel
    if launched(parallel) or config.watchdog.enabled or not engine_spec(parallel).is_one_process:
        return True
    return bool(parallel.machines > 1 or parallel.rendezvous or local_processes(config) > 1)


def _train_here(job: Job, interrupts: SignalHandler, emit: Emit) -> RunResult:
    folder = RunFolder(job.config.output)
    liveness.reset()
    with folder.claimed(), interrupts.handled():
        try:
            with interrupts.deferred():  # an import that is cut short fails in odd ways
                from surefit.core.world import ALONE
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
                liveness.reset()
        except (Exception, KeyboardInterrupt) as error:
            folder.record_failure(RunResult.of(error), emit)
            if isinstance(error, Diagnosis):
                error.during_training = liveness.begun
            raise
