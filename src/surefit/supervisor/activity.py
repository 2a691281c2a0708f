"""Progress that a rank cannot report itself: inside a download, a large read or write, or a compile.

Its own use of the processor does not count, since a stuck rank often spins.
"""

import psutil

SECONDS_BETWEEN_READINGS = 0.7
LEAST_BYTES_MOVED = 1 << 14  # between two readings; a loop that logs its retries moves less
LEAST_GROWTH = 1 << 20
LEAST_SHARE_OF_A_CORE = 0.1


class Activity:
    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._quiet = 0.0
        self._moved = 0
        self._peak = 0
        self._compiled = 0.0

    def went_on(self, seconds: float, ticked: bool, memory: int, reported: int) -> bool:
        """`reported` is how many bytes it has sent to us, which are no work."""
        self._quiet = 0.0 if ticked else self._quiet + seconds
        if self._quiet < SECONDS_BETWEEN_READINGS:
            return ticked
        moved, compiled = self._bytes_moved() - reported, self._seconds_in_children()
        grew = moved - self._moved >= LEAST_BYTES_MOVED or memory - self._peak >= LEAST_GROWTH
        compiling = compiled - self._compiled >= LEAST_SHARE_OF_A_CORE * self._quiet
        self._quiet, self._compiled, self._moved = 0.0, compiled, moved
        if grew:
            self._peak = max(memory, self._peak)
        return grew or compiling

    def _bytes_moved(self) -> int:
        if not hasattr(self._process, "io_counters"):  # macOS
            return 0
        counters = self._process.io_counters()
        return counters.read_chars + counters.write_chars + counters.read_bytes  # the last has a mapped file's pages

    def _seconds_in_children(self) -> float:
        total = sum(self._process.cpu_times()[2:4])  # of those that have ended
        for child in self._process.children(recursive=True):
            total += sum((child.as_dict(["cpu_times"])["cpu_times"] or ())[:4])
        return total
