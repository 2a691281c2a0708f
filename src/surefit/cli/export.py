from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from surefit.cli.reporting import RunName, TrustRemoteCode, reported


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def export(
    run: RunName,
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Fold a LoRA adapter into its base model.")] = False,
    precision: Annotated[Precision, typer.Option(help="Of the merged weights.")] = Precision.fp32,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a run's model to a folder of its own."""
    with reported() as terminal:
        from surefit.training.using import Finished

        Finished.find(run, trust_remote_code).export(destination, merge, precision.value, terminal)
    print(destination)
