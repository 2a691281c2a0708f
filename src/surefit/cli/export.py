from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from surefit.cli.exit_status import reported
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
        Precision | None, typer.Option(help="Of merged weights: fp32, or fp16 in a GGUF file.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a run's model to a folder of its own, or to a GGUF file."""
    with reported() as terminal:
        from surefit.commands import export
        from surefit.training.trained_model import TrainedModel

        finished = TrainedModel.find(run, trust_remote_code)
        export.export(finished, destination.expanduser(), merge, precision and precision.value, terminal)
    print(destination)
