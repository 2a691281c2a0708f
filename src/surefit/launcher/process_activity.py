"""Detects progress that a rank cannot report itself: inside a download, a large read or write, a compile or a reward.

The rank's own CPU use does not count, since a stuck rank often spins. A stuck rank can also show each kind of
activity below, so each counts only for a limited time after the rank's last tick.
"""

from contextlib import suppress
from typing import NamedTuple

import psutil

from surefit.core.liveness import STEP_PHASES
from surefit.launcher.rank_status import RankStatus

SECONDS_BETWEEN_READINGS = 0.7
MIN_BYTES_MOVED = 1 << 14  # A loop that only logs its retries moves less than this between two readings.
MIN_GROWTH_BYTES = 1 << 20
MIN_CPU_SHARE = 0.1
READINGS_PER_ANSWER = 4  # A reward that reads more often, while no subprocess ends, is reading an endless loop.

COMPILING_PHASES = (*STEP_PHASES, "loading", "compiling", "evaluation", "generation", "scoring")
TRANSFER_PHASES = ("tokenizing", "loading", "saving", "exporting")
MAX_COMPILE_SECONDS = 1800
MAX_TRANSFER_SECONDS = 12 * 3600  # One file may be a large download on a slow line.
MAX_SUBPROCESS_SECONDS = 15  # In a phase where surefit compiles nothing, a busy subprocess is the user's code.


class ProcessActivity(NamedTuple):
    """Says what a rank has done between two readings."""

    moved_bytes: bool = False
    grew: bool = False  # Its memory has reached a new peak.
    has_busy_child: bool = False
    got_result: bool = False  # A subprocess has ended, or the rank has read something.


def is_progress(activity: ProcessActivity, rank: RankStatus, seconds_since_tick: float, stall_limit: float) -> bool:
    """Return whether the activity counts as progress for a rank that has not ticked."""
    if rank.phase == "rewards":
        # Output that only piles up in memory comes from a subprocess that prints in a loop.
        if activity.got_result and not activity.grew and seconds_since_tick < stall_limit * rank.answers:
            return True
        is_busy = activity.moved_bytes or activity.grew or activity.has_busy_child
        return is_busy and seconds_since_tick < MAX_SUBPROCESS_SECONDS
    child_limit = MAX_COMPILE_SECONDS if rank.phase in COMPILING_PHASES else MAX_SUBPROCESS_SECONDS
    bytes_limit = MAX_TRANSFER_SECONDS if rank.phase in TRANSFER_PHASES else MAX_COMPILE_SECONDS
    if activity.has_busy_child and seconds_since_tick < child_limit:
        return True
    return (activity.moved_bytes or activity.grew) and seconds_since_tick < bytes_limit


class ActivityMonitor:
    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._bytes_moved = self._bytes_read = self._peak_memory = 0
        self._idle_seconds = self._ended_seconds = self._child_seconds = 0.0
        self._readings = 0  # It counts readings with new input, since the rank ticked or a subprocess ended.
        self._children: set[int] = set()

    def read(self, seconds: float, ticked: bool, memory: int, reported_bytes: int, answers: int) -> ProcessActivity:
        """Take a reading if one is due. `reported_bytes` were sent to the supervisor, and do not count as work."""
        self._readings *= not ticked
        self._idle_seconds = 0.0 if ticked else self._idle_seconds + seconds
        if self._idle_seconds < SECONDS_BETWEEN_READINGS:
            return ProcessActivity()
        io = self._process.io_counters() if hasattr(self._process, "io_counters") else None  # macOS has none.
        read = io.read_chars if io else 0
        moved = read + (io.write_chars + io.read_bytes if io else 0) - reported_bytes  # read_bytes covers mapped files.
        child_seconds = ended_seconds = sum(self._process.cpu_times()[2:4])  # This covers the children that have ended.
        for child in self._process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child_seconds += sum((child.as_dict(["cpu_times"])["cpu_times"] or ())[:4])
        children = {child.pid for child in self._process.children()}
        child_ended = bool(self._children - children) or ended_seconds > self._ended_seconds
        has_read = read > self._bytes_read
        self._readings = 0 if child_ended else self._readings + has_read
        activity = ProcessActivity(
            moved_bytes=moved - self._bytes_moved >= MIN_BYTES_MOVED,
            grew=memory - self._peak_memory >= MIN_GROWTH_BYTES,
            has_busy_child=child_seconds - self._child_seconds >= MIN_CPU_SHARE * self._idle_seconds,
            got_result=child_ended or (has_read and self._readings <= READINGS_PER_ANSWER * answers),
        )
        self._idle_seconds, self._child_seconds, self._children = 0.0, child_seconds, children
        self._bytes_moved, self._bytes_read, self._ended_seconds = moved, read, ended_seconds
        if activity.moved_bytes or activity.grew:
            self._peak_memory = max(memory, self._peak_memory)
        return activity
