"""Progress that a rank cannot report itself: inside a download, a large read or write, a compile, or a reward.

Its own use of the processor does not count, since a stuck rank often spins. Each sign below can also come from a
rank that is stuck, so each counts for a limited time after the rank's last tick.
"""

from contextlib import suppress
from typing import NamedTuple

import psutil

from surefit.core.liveness import STEP_PHASES
from surefit.launcher.rank_status import Sighting

SECONDS_BETWEEN_READINGS = 0.7
LEAST_BYTES_MOVED = 1 << 14  # between two readings; a loop that logs its retries moves less
LEAST_GROWTH = 1 << 20
LEAST_SHARE_OF_A_CORE = 0.1
READINGS_PER_ANSWER = 4  # a reward that reads more often, while no subprocess ends, listens to a loop

COMPILING_PHASES = (*STEP_PHASES, "loading", "compiling", "evaluation", "generation", "scoring")
TRANSFER_PHASES = ("tokenizing", "loading", "saving", "exporting")
LONGEST_COMPILE_SECONDS = 1800
LONGEST_TRANSFER_SECONDS = 12 * 3600  # of one file, which may be a large download on a slow line
LONGEST_SUBPROCESS_SECONDS = 15  # where surefit compiles nothing, a busy subprocess is the user's code


class Signs(NamedTuple):
    """What a rank has done between two readings."""

    moved_bytes: bool = False
    grew: bool = False
    has_busy_child: bool = False
    got_result: bool = False  # a subprocess has ended, or the rank has read something


def is_progress(signs: Signs, rank: Sighting, seconds_since_tick: float, limit: float) -> bool:
    """Return whether the signs excuse a rank that has not ticked. `limit` is the run's stall limit."""
    if rank.phase == "rewards":
        # Output that only piles up in memory is that of a subprocess which prints in a loop.
        if signs.got_result and not signs.grew and seconds_since_tick < limit * rank.answers:
            return True
        is_busy = signs.moved_bytes or signs.grew or signs.has_busy_child
        return is_busy and seconds_since_tick < LONGEST_SUBPROCESS_SECONDS
    for_child = LONGEST_COMPILE_SECONDS if rank.phase in COMPILING_PHASES else LONGEST_SUBPROCESS_SECONDS
    for_bytes = LONGEST_TRANSFER_SECONDS if rank.phase in TRANSFER_PHASES else LONGEST_COMPILE_SECONDS
    if signs.has_busy_child and seconds_since_tick < for_child:
        return True
    return (signs.moved_bytes or signs.grew) and seconds_since_tick < for_bytes


class Activity:
    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._quiet = 0.0
        self._moved = 0
        self._read = 0
        self._peak = 0
        self._readings = 0  # at which it had read something, since it ticked or a subprocess ended
        self._ended_seconds = 0.0
        self._child_seconds = 0.0
        self._children: set[int] = set()

    def signs(self, seconds: float, ticked: bool, memory: int, reported: int, answers: int) -> Signs:
        """`reported` is how many bytes the rank has sent to us, which are no work. A reward is judging `answers`."""
        self._readings *= not ticked
        self._quiet = 0.0 if ticked else self._quiet + seconds
        if self._quiet < SECONDS_BETWEEN_READINGS:
            return Signs()
        read, otherwise_moved = self._bytes()
        moved, child_seconds = read + otherwise_moved - reported, self._seconds_in_children()
        children = {child.pid for child in self._process.children()}
        ended_seconds = sum(self._process.cpu_times()[2:4])  # shows those that were too short to be seen
        has_ended = bool(self._children - children) or ended_seconds > self._ended_seconds
        self._readings = 0 if has_ended else self._readings + (read > self._read)
        signs = Signs(
            moved_bytes=moved - self._moved >= LEAST_BYTES_MOVED,
            grew=memory - self._peak >= LEAST_GROWTH,
            has_busy_child=child_seconds - self._child_seconds >= LEAST_SHARE_OF_A_CORE * self._quiet,
            got_result=has_ended or (read > self._read and self._readings <= READINGS_PER_ANSWER * answers),
        )
        self._quiet, self._child_seconds, self._children = 0.0, child_seconds, children
        self._moved, self._read, self._ended_seconds = moved, read, ended_seconds
        if signs.moved_bytes or signs.grew:
            self._peak = max(memory, self._peak)
        return signs

    def _bytes(self) -> tuple[int, int]:
        """Return the bytes that it has read, and those that it has written or paged in from a mapped file."""
        if not hasattr(self._process, "io_counters"):  # macOS
            return 0, 0
        counters = self._process.io_counters()
        return counters.read_chars, counters.write_chars + counters.read_bytes

    def _seconds_in_children(self) -> float:
        total = sum(self._process.cpu_times()[2:4])  # of those that have ended
        for child in self._process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += sum((child.as_dict(["cpu_times"])["cpu_times"] or ())[:4])
        return total
