"""What every command shares: the terminal view, and the exit status."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from surefit.diagnoses import Diagnosis, Interrupted
from surefit.events import Note
from surefit.events.terminal import Terminal

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML config: ours, axolotl's or ChatLLaMA's.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides by dotted key, as train.steps=10.")
]
StageType = Annotated[
    str | None, typer.Option("--type", "-t", metavar="ACTOR|REWARD|RL|ALL", help="The stages of a ChatLLaMA config.")
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's output folder, or a model folder.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")]

REFUSED, STOPPED = 2, 3


@contextmanager
def reported() -> Iterator[Terminal]:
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
