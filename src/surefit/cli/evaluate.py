import json
import re
from pathlib import Path
from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import TrustRemoteCode


def evaluate(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN... [KEY=VALUE]...",
            help="A run or a checkpoint, or several to compare; then how to read the rows, such as data.format=chat.",
        ),
    ],
    data: Annotated[str | None, typer.Option(help="Score on this file instead of the run's held-out rows.")] = None,
    score: Annotated[
        str | None, typer.Option(metavar="labels|json|text|FILE.py:NAME", help="Default: as the run was scored.")
    ] = None,
    tasks: Annotated[
        str | None, typer.Option(metavar="TASK,...", help="Run these tasks of lm-evaluation-harness instead.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help="How many prompts each model answers. Default: 200, or more short ones.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. Default: about 1.5 times the longest reference.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores and every answer as JSON.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score a run and the model that it started from, or compare runs."""
    overrides = [each for each in arguments[1:] if re.match(r"\s*[\w.]+\s*=", each) and not Path(each).is_dir()]
    with exit_on_error() as terminal:
        from surefit.cli.score_tables import comparison_text, result_text
        from surefit.commands.evaluate import EvalOptions, evaluate_runs
        from surefit.core.terminal import printable

        options = EvalOptions(data, overrides, limit, max_new_tokens, score, re.findall(r"[^,\s][^,]*", tasks or ""))
        names = [each for each in arguments if each not in overrides]
        results, ranking = evaluate_runs(names, options, trust_remote_code, terminal)
    if len(names) == 1:
        print(json.dumps(results[names[0]]) if as_json else printable(result_text(results[names[0]])))
    else:
        both = {"runs": results, "ranking": ranking and ranking.as_json()}
        print(json.dumps(both) if as_json else printable(comparison_text(results, ranking)))
