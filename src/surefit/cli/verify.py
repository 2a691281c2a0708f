from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import ConfigFile, Overrides, StageType
from surefit.core.events import Note


def verify(
    config: ConfigFile,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to compare.")] = 3,
    layers: Annotated[int | None, typer.Option(min=1, help="Verify only the model's first layers.")] = None,
    stage: StageType = None,
) -> None:
    """Check that the parallel layout trains as a single process does."""
    from surefit.commands import verify
    from surefit.commands.load_config import read_config

    with exit_on_error() as terminal:
        settings = read_config(config, overrides or [], terminal, stage=stage)
        if comparison := verify.verify(settings, steps, layers, terminal):
            terminal.stop_bar()
            print(comparison.table(), flush=True)
            comparison.require_agreement()
            terminal(Note("verified: this layout gives the same result as a single process"))
