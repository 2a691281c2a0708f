"""Keeps a closed standard stream from ending a run. The run's files hold everything that matters."""

import errno
import io
import os
import select
import sys
from typing import Any, TextIO

READER_IS_GONE = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)

_discarded: set[int] = set()


def open_closed_descriptors() -> None:
    """Point closed standard descriptors at the null device, or the next file to be opened would take their place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def is_discarded(descriptor: int) -> bool:
    return descriptor in _discarded


def discard(descriptor: int) -> None:
    _discarded.add(descriptor)
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, descriptor)
    os.close(null)


def discard_if_unread() -> None:
    """Replace output pipes that have lost their reader, on which a subprocess would die of SIGPIPE."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, 0)
    for descriptor, happened in poll.poll(0):
        if happened & (select.POLLERR | select.POLLHUP):
            discard(descriptor)


def guard_streams(prints_results: bool = True) -> None:
    """Make this process's standard streams drop what nobody can read. Call it only in surefit's own processes."""
    open_closed_descriptors()
    sys.stdin = sys.stdin or io.TextIOWrapper(io.FileIO(0, closefd=False))
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(1, sys.stdout, prints_results)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(2, sys.stderr, False)


class _Output(io.FileIO):
    holds_results = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.holds_results and error.errno not in READER_IS_GONE:
                raise  # A full disk must not lose a result silently.
            discard(self.fileno())
            return len(data)


def _guarded(descriptor: int, stream: TextIO | None, holds_results: bool) -> TextIO:
    raw = _Output(descriptor, "w", closefd=False)
    raw.holds_results = holds_results
    if stream is None:
        return io.TextIOWrapper(io.BufferedWriter(raw), "utf-8", "backslashreplace")
    stream.flush()
    by_line = bool(stream.line_buffering or getattr(stream, "write_through", False))
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, stream.errors, line_buffering=by_line)
