"""The supervisor's handle on one rank on its machine: it reads the rank's reports and inspects its process."""

import json
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress

import psutil

from surefit.core.events import Emit
from surefit.launcher.channel import PROGRESS, Channel, decode_event, format_stack
from surefit.launcher.heartbeat import DUMP_SIGNAL
from surefit.launcher.process_activity import ActivityMonitor, is_progress
from surefit.launcher.rank_status import RankStatus
from surefit.models.host_memory import oom_kills
from surefit.training.result import RunResult

SILENT_AFTER_SECONDS = 1.2
SECONDS_TO_DIE = 10


class RankProcess:
    child: "subprocess.Popen[bytes] | None" = None

    def __init__(self, channel: Channel, emit: Emit | None) -> None:
        """Make the rank's pipe, which must exist before its process is started and passed to `attach`."""
        os.mkfifo(channel.pipe)
        self._pipe = os.open(channel.pipe, os.O_RDWR | os.O_NONBLOCK)
        self._channel, self._emit = channel, emit
        self._progress = channel.open_progress()
        self._unread, self._bytes_received = b"", 0
        self._ticks: int | None = None
        self._ticked = False
        self._seconds_since_heartbeat = self.seconds_since_tick = 0.0
        self._earlier_oom_kills = self._oom_kills_at_tick = oom_kills()
        self._dump_offset: int | None = None

    def attach(self, child: "subprocess.Popen[bytes]") -> None:
        self.child, self.process = child, psutil.Process(child.pid)
        self._monitor = ActivityMonitor(self.process)
        self.status = RankStatus(self._channel.rank, socket.gethostname(), child.pid)

    def fileno(self) -> int:
        """Let `select` wait for this rank's messages."""
        return self._pipe

    def read_messages(self) -> None:
        with suppress(BlockingIOError):  # The pipe is empty.
            self._unread += (data := os.read(self._pipe, 1 << 20))
            self._bytes_received += len(data)
        *lines, self._unread = self._unread.split(b"\n")
        for kind, values in map(json.loads, lines):
            if kind == "heartbeat":
                ticks = values.pop("ticks", self._ticks)
                self._ticked |= ticks != self._ticks
                self._ticks, self._seconds_since_heartbeat, self._dump_offset = ticks, 0.0, None
                vars(self.status).update(values)
            elif kind == "RunResult":
                self.status.result = RunResult(**values)
            elif self._emit:
                self._emit(decode_event(kind, values))

    def poll(self, seconds: float, stall_limit: float) -> RankStatus:
        """Update and return the rank's status. `seconds` have passed since the last call."""
        assert self.child
        status, kills = self.status, oom_kills()
        status.exit_code = self.child.poll()
        self.read_messages()
        self._seconds_since_heartbeat += seconds
        status.step, status.begun, phase, status.answers, oom_remedy = PROGRESS.unpack(self._progress)
        status.phase = phase.rstrip(b"\0").decode() or "imports"
        if status.exit_code is not None:
            if status.exit_code == -signal.SIGKILL and oom_kills() > self._earlier_oom_kills:
                status.oom_killed = True
                with suppress(ValueError):  # It was not running a micro-batch.
                    status.oom_remedy = json.loads(oom_remedy.rstrip(b"\0"))
            status.condition = "exited"
            return status
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It is exiting, and the next poll will show how.
            frozen = self.process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            silent = self._seconds_since_heartbeat > SILENT_AFTER_SECONDS
            status.condition = "frozen" if frozen else "silent" if silent else "running"
            status.memory = self.process.memory_info().rss or status.memory
            self.seconds_since_tick = 0.0 if self._ticked else self.seconds_since_tick + seconds
            if self._ticked:  # A rank that ticks was not the victim of an earlier kill.
                self._earlier_oom_kills, self._oom_kills_at_tick = self._oom_kills_at_tick, kills
            activity = self._monitor.read(seconds, self._ticked, status.memory, self._bytes_received, status.answers)
            status.progress += self._ticked or is_progress(activity, status, self.seconds_since_tick, stall_limit)
        self._ticked = False
        if self._dump_offset is not None:
            status.stack = _parse_stack_dump(self._channel.stack_dump.read_bytes()[self._dump_offset :]) or status.stack
        return status

    def request_stack_dump(self) -> None:
        """Ask a silent rank for its stack, since its last heartbeat came before the call that it is stuck in."""
        if self.status.condition == "silent" and self._ticks is not None and self._dump_offset is None:
            self._dump_offset = self._channel.stack_dump.stat().st_size
            self.send_signal(DUMP_SIGNAL)

    def send_signal(self, number: int) -> None:
        if self.child:
            self.child.send_signal(number)

    def kill_group(self) -> None:
        if self.child:
            with suppress(ProcessLookupError, PermissionError):  # The group is empty; macOS raises the second.
                os.killpg(self.child.pid, signal.SIGKILL)

    def close(self) -> bool:
        """Return whether the process is gone. One that waits for a driver or a file server can survive SIGKILL."""
        os.close(self._pipe)
        self._progress.close()
        with suppress(subprocess.TimeoutExpired):
            return not self.child or self.child.wait(SECONDS_TO_DIE) is not None
        return False


def _parse_stack_dump(dump: bytes) -> list[str]:
    """Return the main thread's stack. faulthandler writes that thread last, and its innermost frame first."""
    main = dump.decode(errors="replace").strip().rpartition("\n\n")[2]
    return format_stack(re.findall(r'File "(.*)", line (\d+) in (.*)', main))[::-1]
