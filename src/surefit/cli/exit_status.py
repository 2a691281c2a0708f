"""What every command shares: the terminal view, and the exit status."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import typer

from surefit.core.diagnoses import Diagnosis, Interrupted
from surefit.core.events import Note

if TYPE_CHECKING:
    from surefit.core.terminal import Terminal

REFUSED, STOPPED = 2, 3


@contextmanager
def reported() -> "Iterator[Terminal]":
    from surefit.core.terminal import Terminal

    with Terminal() as terminal:
        try:
            yield terminal
        except Diagnosis as diagnosis:
            if not diagnosis.shown_elsewhere:
                terminal.diagnosis(diagnosis)
            raise typer.Exit(STOPPED if diagnosis.during_training else REFUSED) from None
        except KeyboardInterrupt as interrupt:
            terminal(Note("interrupted"))
            raise typer.Exit(
                128 + (interrupt.signal if isinstance(interrupt, Interrupted) else signal.SIGINT)
            ) from None
