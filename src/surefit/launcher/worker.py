"""Each rank runs this program: `python -m surefit.launcher.worker FOLDER ATTEMPT_ID SUPERVISOR_PID`."""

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
from surefit.core.world import ALONE
from surefit.distributed.engines.specs import engine_spec
from surefit.distributed.placement import Placement, placement_from_env
from surefit.launcher.channel import JOB_FILE, Channel
from surefit.launcher.heartbeat import Heartbeat, format_frames
from surefit.training.job import Job
from surefit.training.result import RunResult
from surefit.training.signals import SignalHandler

PR_SET_PDEATHSIG = 1


def main(folder: str, attempt_id: str, supervisor_pid: str) -> None:
    if sys.platform == "linux":  # The kernel then kills this rank with its supervisor, even if it is frozen or stuck.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(supervisor_pid):
        sys.exit("this rank's supervisor has exited")
    os.dup2(2, 1)  # Standard output is for results, and some libraries print there.
    guard_streams(prints_results=False)
    job = Job.from_json(Path(folder, JOB_FILE).read_text(encoding="utf-8"))
    heartbeat, placement = (
        Heartbeat(Channel(Path(folder), int(os.environ["RANK"]))),
        placement_from_env(job.config.parallel),
    )
    assert placement
    if job.config.watchdog.enabled:
        heartbeat.start()
    signals = SignalHandler(lambda _: None)  # The supervisor tells the user about a signal.
    with signals.handled():
        try:
            result = _run(job, placement, attempt_id, signals, heartbeat)
        except BaseException as error:  # noqa: BLE001 - the supervisor reports it
            result = replace(_result_of(error, placement), stack=format_frames(traceback.walk_tb(error.__traceback__)))
        with signals.recording_only():
            sys.stdout.flush()
            heartbeat.send(result)
            # Exiting would break the other ranks' collectives, and bury the cause under their errors.
            while os.getppid() == int(supervisor_pid):
                time.sleep(1)


def _run(job: Job, placement: Placement, attempt_id: str, signals: SignalHandler, heartbeat: Heartbeat) -> RunResult:
    gc.disable()  # Imported objects are never freed, and searching them for garbage takes seconds.
    with signals.deferred():  # An interrupted import fails in misleading ways.
        from surefit.distributed.rendezvous import init_world
        from surefit.models.hardware import device_kind
        from surefit.training.run import Run

    gc.freeze()
    gc.enable()
    config, world = job.config, ALONE
    if job.lookahead:
        from surefit.training.stage_preflight import check_stage

        return RunResult("done", config=check_stage(config, job.lookahead).as_given())
    if placement.size > 1 or not engine_spec(config.parallel).is_one_process:
        liveness.has_peers = True
        world = init_world(placement, device_kind(config.train.device), attempt_id, config.watchdog.enabled)
        heartbeat.send({"world_pids": [member.pid for member in world.members]})
    return Run(job, world, signals, heartbeat.send).train()


def _result_of(error: BaseException, placement: Placement) -> RunResult:
    """Report an error of gloo or NCCL as a lost link, and any other error as it is."""
    causes = [cause for cause in (error, error.__cause__) if isinstance(cause, RuntimeError)]
    broken = (cause for cause in causes if "gloo/transport" in str(cause) or "NCCL" in str(cause))
    if placement.size > 1 and (cause := next(broken, None)) and "out of memory" not in str(cause):
        hint = (
            "between machines, check the network; in a container, check the size of /dev/shm\n"
            "set NCCL_DEBUG=INFO for details, and run the same command to resume"
        )
        lost = Diagnosis("link-lost", f"rank {placement.rank} lost its connection", saw=describe(cause), help=hint)
        return replace(RunResult.of(lost), status="stopped")
    return RunResult.of(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
