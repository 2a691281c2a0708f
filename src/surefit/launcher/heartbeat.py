"""The heartbeat is a thread in each rank that tells the watchdog what the main thread is doing."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable
from types import FrameType
from typing import Any

from surefit.core.liveness import liveness
from surefit.launcher.channel import PROGRESS, Channel, encode, format_stack

INTERVAL_SECONDS = 0.5
IDLE_BEATS = 2  # Collectives matter only in a stall, so they are read after this many heartbeats with no progress.
DUMP_SIGNAL = signal.SIGUSR2


class Heartbeat:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pipe = channel.pipe.open("wb")
        self._lock = threading.RLock()
        self._pending: tuple[Any, str] = None, ""
        self._progress = channel.open_progress()
        liveness.on_change = self._publish_progress

    def start(self) -> None:
        faulthandler.register(DUMP_SIGNAL, self._channel.stack_dump.open("a"), all_threads=True)
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def send(self, message: Any) -> None:
        with self._lock:
            try:
                self._pipe.write(encode(message))
                self._pipe.flush()
            except BrokenPipeError:
                os.killpg(0, signal.SIGKILL)  # The supervisor is dead.

    def _publish_progress(self) -> None:
        # `pack_into` would clear the memory first, and the supervisor might read it in between.
        self._progress[:] = PROGRESS.pack(
            liveness.step, liveness.begun, liveness.phase.encode(), liveness.answers, liveness.oom_remedy.encode()
        )

    def _run(self) -> None:
        recent: deque[int] = deque(maxlen=IDLE_BEATS)
        main_thread = threading.main_thread().ident or 0
        while True:
            ticks = liveness.ticks + len(sys.modules)
            groups = _collective_counts() if recent.count(ticks) == IDLE_BEATS else {}
            self.send(
                {
                    "ticks": ticks,
                    "stall_limit": liveness.stall_limit(),
                    "stack": format_frames(traceback.walk_stack(sys._current_frames()[main_thread]))[::-1],
                    "collectives": sum(entered for entered, _ in groups.values()),
                    "waiting_for": liveness.waiting_for or self._pending_collective(groups),
                }
            )
            recent.append(ticks)
            time.sleep(INTERVAL_SECONDS)

    def _pending_collective(self, groups: dict[str, tuple[int, int]]) -> str:
        """Name the engine's unfinished collective. Only torch's flight recorder has it, and that is slow to read."""
        if all(entered == completed for entered, completed in groups.values()):
            return ""
        if self._pending[0] != groups:
            entries = [entry for record in _flight_records(True).values() for entry in record.get("entries", [])]
            names = [f"{each['profiling_name']} of {each['input_sizes']}" for each in entries if not each["retired"]]
            self._pending = groups, names[0] if names else "" if entries else "a collective"
        return self._pending[1]


def format_frames(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return format_stack((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)


def _flight_records(with_collectives: bool) -> dict[str, Any]:
    c10d = sys.modules["torch"]._C._distributed_c10d
    return {
        backend: json.loads(getattr(c10d, name)(includeCollectives=with_collectives))
        for backend, name in {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}.items()
        if hasattr(c10d, name)
    }


def _collective_counts() -> dict[str, tuple[int, int]]:
    """Return, for each process group, how many collectives this rank has entered and how many it has completed."""
    return {
        f"{backend} {name}": (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for backend, record in (_flight_records(False) if liveness.has_peers else {}).items()
        for name, status in record.get("pg_status", {}).items()
    }
