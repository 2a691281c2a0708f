from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import ConfigFile


def sweep(
    config: ConfigFile,
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="KEY=[VALUE,...]...", help="The values to try, as in 'optimizer.lr=[1e-4,3e-4]'."),
    ],
    finish_all: Annotated[bool, typer.Option("--finish-all", help="Train the poor runs to their end too.")] = False,
) -> None:
    """Train a run for each combination of values, and rank the runs."""
    with exit_on_error() as terminal:
        from surefit.cli.score_tables import ranking_text
        from surefit.commands.sweep import sweep
        from surefit.core.terminal import printable
        from surefit.evaluation.verdict import VERDICTS

        result = sweep(config, arguments, not finish_all, terminal)
    lines = [f"{name} is {VERDICTS[verdict]}." for name, verdict in result.verdicts.items()]
    lines = [ranking_text(result.ranking, result.verdicts)] if result.ranking else lines
    lines += [f"{name} {reason}" for name, reason in result.unfinished.items()]
    print(printable("\n".join(lines)), result.report, sep="\n")
