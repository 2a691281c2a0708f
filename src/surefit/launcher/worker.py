"""The program that each rank runs: `python -m surefit.launcher.worker FOLDER ATTEMPT SUPERVISOR_PID`."""

import ctypes
import gc
import os
import signal
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

from surefit.core.diagnoses import Diagnosis, describe
from surefit.core.liveness import liveness
from surefit.core.std_streams import guard_streams
from surefit.distributed.engines.specs import engine_spec
from surefit.distributed.placement import Placement, launched
from surefit.launcher.channel import Wire, stack_lines
from surefit.launcher.heartbeat import Heartbeat
from surefit.training.job import Job
from surefit.training.result import RunResult
from surefit.training.signals import SignalHandler

PR_SET_PDEATHSIG = 1


def main(folder: str, attempt: str, supervisor: str) -> None:
    _die_with(int(supervisor))
    os.dup2(2, 1)  # standard output is for results, and some libraries print there
    guard_streams(prints_results=False)
    wire = Wire(Path(folder), int(os.environ["RANK"]))
    job, heartbeat = Job.from_json(wire.job.read_text(encoding="utf-8")), Heartbeat(wire)
    placement = launched(job.config.parallel)
    assert placement
    if job.config.watchdog.enabled:
        heartbeat.start()
    interrupts = SignalHandler(lambda _: None)  # the supervisor announces a signal
    with interrupts.handled():
        try:
            ending = _work(job, placement, attempt, interrupts, heartbeat)
        except BaseException as error:  # noqa: BLE001 - the supervisor reports it
            stack = stack_lines(traceback.walk_tb(error.__traceback__))
            ending = replace(_ending(error, placement), stack=stack)
        with interrupts.noted():
            sys.stdout.flush()
            heartbeat.send(ending)
            # Leaving would break the other ranks' collectives, and bury the cause under their errors.
            while os.getppid() == int(supervisor):
                time.sleep(1)


def _die_with(supervisor: int) -> None:
    """The kernel does it, so that it works on a rank that is frozen or stuck."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != supervisor:
        sys.exit("the supervisor is gone")


def _work(job: Job, placement: Placement, attempt: str, interrupts: SignalHandler, heartbeat: Heartbeat) -> RunResult:
    gc.disable()  # what is imported lives for good, and searching it for garbage takes seconds
    with interrupts.deferred():  # an import that is cut short fails in odd ways
        from surefit.core.world import ALONE
        from surefit.distributed.rendezvous import init_world
        from surefit.models.hardware import device_kind
        from surefit.training.run import Run

    gc.freeze()
    gc.enable()
    config, world = job.config, ALONE
    if job.ahead:
        from surefit.training.stage_preflight import check_stage

        return RunResult("done", config=check_stage(config, job.ahead).as_given())
    if placement.size > 1 or not engine_spec(config.parallel).is_one_process:
        liveness.has_peers = True
        world = init_world(placement, device_kind(config.train.device), attempt, config.watchdog.enabled)
        heartbeat.send({"company": [member.pid for member in world.members]})
    return Run(job, world, interrupts, heartbeat.send).train()


def _ending(error: BaseException, placement: Placement) -> RunResult:
    causes = [cause for cause in (error, error.__cause__) if isinstance(cause, RuntimeError)]
    broken = (cause for cause in causes if "gloo/transport" in str(cause) or "NCCL" in str(cause))
    if placement.size > 1 and (cause := next(broken, None)) and "out of memory" not in str(cause):
        hint = (
            "between machines, look at the network; in a container, at the size of /dev/shm\n"
            "NCCL_DEBUG=INFO tells more; the same command resumes"
        )
        broke = Diagnosis("link-lost", f"rank {placement.rank} lost its connection", saw=describe(cause), help=hint)
        return replace(RunResult.of(broke), status="stopped")
    return RunResult.of(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
