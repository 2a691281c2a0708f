"""A rank on this machine, seen from outside its process."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress

import psutil

from surefit.core.events import Emit
from surefit.launcher.channel import PLACE, Wire, event_from, frame_line
from surefit.launcher.heartbeat import DUMP_SIGNAL
from surefit.launcher.process_activity import Activity, is_progress
from surefit.launcher.rank_status import Sighting
from surefit.models.host_memory import oom_kills
from surefit.training.result import RunResult

SILENT_AFTER_SECONDS = 1.2
SECONDS_TO_DIE = 10


class Watched:
    def __init__(self, wire: Wire, emit: Emit | None) -> None:
        """Made before its process, which is then given to `follow`. `emit` gets its events."""
        os.mkfifo(wire.pipe)
        self.pipe = os.open(wire.pipe, os.O_RDWR | os.O_NONBLOCK)
        self._wire = wire
        self._place = wire.place()
        self._emit = emit
        self._unread = b""
        self._received = 0
        self._ticks: int | None = None
        self._silence = 0.0
        self.seconds_since_tick = 0.0
        self._oom_kills = self._kills_at_tick = oom_kills()
        self._advanced = False
        self._dump_from: int | None = None
        self._child: subprocess.Popen[bytes] | None = None

    def follow(self, child: "subprocess.Popen[bytes]") -> None:
        self._child, self.process = child, psutil.Process(child.pid)
        self._activity = Activity(self.process)
        self.sighting = Sighting(self._wire.rank, socket.gethostname(), child.pid)

    def read(self) -> None:
        with suppress(BlockingIOError):  # the pipe is empty
            self._unread += (data := os.read(self.pipe, 1 << 20))
            self._received += len(data)
        *lines, self._unread = self._unread.split(b"\n")
        for kind, values in map(json.loads, lines):
            if kind == "beat":
                ticks = values.pop("ticks", self._ticks)
                self._advanced |= ticks != self._ticks
                self._ticks, self._silence, self._dump_from = ticks, 0.0, None
                vars(self.sighting).update(values)
            elif kind == "RunResult":
                self.sighting.ending = RunResult(**values)
            elif self._emit:
                self._emit(event_from(kind, values))

    def look(self, seconds: float, limit: float) -> Sighting:
        """`seconds` have passed since the last look, and `limit` is the run's stall limit."""
        assert self._child
        sighting = self.sighting
        kills = oom_kills()
        sighting.exit_code = self._child.poll()
        self.read()
        self._silence += seconds
        sighting.step, sighting.begun, phase, sighting.answers, relief = PLACE.unpack(self._place)
        sighting.phase = phase.rstrip(b"\0").decode() or "imports"
        if sighting.exit_code is not None:
            if sighting.exit_code == -signal.SIGKILL and oom_kills() > self._oom_kills:
                sighting.killed_for_memory = True
                with suppress(ValueError):  # it was in no micro-batch
                    sighting.oom_remedy = json.loads(relief.rstrip(b"\0"))
            sighting.condition = "exited"
            return sighting
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it is exiting, and the next look will show how
            frozen = self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            sighting.condition = "frozen" if frozen else "silent" if self._silence > SILENT_AFTER_SECONDS else "running"
            sighting.memory = self.process.memory_info().rss or sighting.memory
            self.seconds_since_tick = 0.0 if self._advanced else self.seconds_since_tick + seconds
            if self._advanced:  # a rank that ticks was not the victim of an earlier kill
                self._oom_kills, self._kills_at_tick = self._kills_at_tick, kills
            signs = self._activity.signs(seconds, self._advanced, sighting.memory, self._received, sighting.answers)
            if self._advanced or is_progress(signs, sighting, self.seconds_since_tick, limit):
                sighting.advances += 1
        self._advanced = False
        if self._dump_from is not None:
            sighting.stack = _dumped_stack(self._wire.stacks.read_bytes()[self._dump_from :]) or sighting.stack
        return sighting

    def ask_for_stack(self) -> None:
        """The last heartbeat of a silent rank shows where it was before the call that holds it."""
        if self.sighting.condition == "silent" and self._ticks is not None and self._dump_from is None:
            self._dump_from = self._wire.stacks.stat().st_size
            self.signal(DUMP_SIGNAL)

    def signal(self, number: int) -> None:
        if self._child:
            self._child.send_signal(number)

    def kill(self) -> None:
        """With all that it started."""
        if self._child:
            with suppress(ProcessLookupError, PermissionError):  # none is left; macOS says so by the second
                os.killpg(self._child.pid, signal.SIGKILL)

    def close(self) -> bool:
        """False if it has outlived SIGKILL, as one that waits on a driver or a file server can."""
        os.close(self.pipe)
        self._place.close()
        try:
            return not self._child or self._child.wait(SECONDS_TO_DIE) is not None
        except subprocess.TimeoutExpired:
            return False


def _dumped_stack(dump: bytes) -> list[str]:
    """faulthandler writes the main thread last, and its innermost frame first."""
    main = dump.decode(errors="replace").strip().rpartition("\n\n")[2]
    lines = (frame_line(*found) for found in re.findall(r'File "(.*)", line (\d+) in (.*)', main))
    return [line for line in lines if line][::-1]
