"""Gives a command its terminal, and turns a diagnosis or an interrupt into an exit status."""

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
def exit_on_error() -> "Iterator[Terminal]":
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
            number = interrupt.signal if isinstance(interrupt, Interrupted) else signal.SIGINT
            raise typer.Exit(128 + number) from None
