from pathlib import Path
from typing import Annotated

import typer

from surefit.cli.exit_status import reported


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Several are overlaid and compared.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Unset, report.html in the first run's folder.")
    ] = None,
) -> None:
    """Write a page of a run's curves, examples, answers and diagnoses."""
    with reported():
        from surefit.commands.report.page import write_report

        path = (output or runs[0] / "report.html").expanduser()
        write_report(runs, path)
    print(path)
