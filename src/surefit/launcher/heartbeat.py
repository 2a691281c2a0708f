"""A rank's side of the watchdog: a thread that says where the main thread is."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from typing import Any

from surefit.core.liveness import liveness
from surefit.launcher.channel import PLACE, Wire, encode, stack_lines

SECONDS_BETWEEN_BEATS = 0.5
BEATS_BEFORE_LOOKING = 2  # at collectives, which matter only in a stall
DUMP_SIGNAL = signal.SIGUSR2


class Heartbeat:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._pipe = wire.pipe.open("wb")
        self._lock = threading.RLock()
        self._pending: tuple[Any, str] = None, ""
        self._place = wire.place()
        liveness.on_move = self._publish_place

    def _publish_place(self) -> None:
        # `pack_into` would clear the memory first, and the supervisor might read it in between.
        self._place[:] = PLACE.pack(
            liveness.step, liveness.begun, liveness.phase.encode(), liveness.answers, liveness.oom_remedy.encode()
        )

    def start(self) -> None:
        faulthandler.register(DUMP_SIGNAL, self._wire.stacks.open("a"), all_threads=True)
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def send(self, message: Any) -> None:
        with self._lock:
            try:
                self._pipe.write(encode(message))
                self._pipe.flush()
            except BrokenPipeError:
                os.killpg(0, signal.SIGKILL)  # the supervisor is dead

    def _beat(self) -> None:
        recent: deque[int] = deque(maxlen=BEATS_BEFORE_LOOKING)
        while True:
            ticks = liveness.ticks + len(sys.modules)
            stands_still = recent.count(ticks) == BEATS_BEFORE_LOOKING
            groups = _process_groups() if stands_still else {}
            self.send(
                {
                    "ticks": ticks,
                    "patience": liveness.patience(),
                    "stack": _main_stack(),
                    "collectives": sum(entered for entered, _ in groups.values()),
                    "waiting_for": liveness.waiting_for or self._pending_collective(groups),
                }
            )
            recent.append(ticks)
            time.sleep(SECONDS_BETWEEN_BEATS)

    def _pending_collective(self, groups: dict[str, tuple[int, int]]) -> str:
        """An engine's own collectives show only in torch's flight recorder, which is slow to read in full."""
        if all(entered == completed for entered, completed in groups.values()):
            return ""
        if self._pending[0] != groups:
            entries = [entry for record in _records(True).values() for entry in record.get("entries", [])]
            names = [
                f"{entry['profiling_name']} of {entry['input_sizes']}" for entry in entries if not entry["retired"]
            ]
            self._pending = groups, names[0] if names else "" if entries else "a collective"
        return self._pending[1]


def _main_stack() -> list[str]:
    return stack_lines(traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]))[::-1]


def _records(with_collectives: bool) -> dict[str, Any]:
    c10d = sys.modules["torch"]._C._distributed_c10d
    dumps = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
    return {
        backend: json.loads(getattr(c10d, name)(includeCollectives=with_collectives))
        for backend, name in dumps.items()
        if hasattr(c10d, name)
    }


def _process_groups() -> dict[str, tuple[int, int]]:
    """How many collectives this rank has entered in each, and the last that it completed."""
    return {
        f"{backend} {name}": (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for backend, record in (_records(False) if liveness.has_peers else {}).items()
        for name, status in record.get("pg_status", {}).items()
    }
