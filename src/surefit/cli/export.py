from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import Merge, RunName, TrustRemoteCode


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def export(
    run: RunName,
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder, or NAME.gguf.")],
    merge: Merge = False,
    precision: Annotated[
        Precision | None, typer.Option(help="The dtype of merged weights. Default: fp32, or fp16 in a GGUF file.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Export a run's model to a standalone folder or a GGUF file."""
    with exit_on_error() as terminal:
        from surefit.commands import export
        from surefit.commands.open_model import open_model

        with open_model(run, trust_remote_code, terminal) as trained:
            export.export(trained, destination.expanduser(), merge, precision and precision.value, terminal)
    print(destination)
