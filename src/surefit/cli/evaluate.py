import json
from typing import Annotated, Any

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import TrustRemoteCode


def evaluate(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's output folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="How to read the rows, such as data.format=chat."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="Score on this file instead of the run's held-out rows.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many prompts each model answers.")] = 200,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. Default: about 1.5 times the longest reference.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores and every answer as JSON.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score a run's model and its base model on held-out rows."""
    with exit_on_error() as terminal:
        from surefit.commands import evaluate
        from surefit.training.trained_model import TrainedModel

        options = evaluate.EvalOptions(data, overrides or [], limit, max_new_tokens)
        result = evaluate.evaluate(TrainedModel.find(run, trust_remote_code), options, terminal)
    print(json.dumps(result) if as_json else _table(result))


def _table(result: dict[str, Any]) -> str:
    width = max(map(len, result["scores"]), default=0)
    lines = [f"{'':<{width}}{'base':>10}{'run':>10}"]
    for name, sides in result["scores"].items():
        cells = (f"{sides[side]:>10.4f}" if side in sides else f"{'-':>10}" for side in ("base", "run"))
        lines.append(f"{name:<{width}}" + "".join(cells))
    if result.get("examples"):
        lines.append(f"\nThe loss is the mean over {result['examples']:,} examples.")
    if result.get("from_training"):
        lines.append(f"The rows that begin with '{result['from_training']}' were measured during training.")
    if "bleu" in result:
        lines.append(
            f"The scores of the answers are out of 100, on {len(result['answers']):,} greedy answers of up to "
            f"{result['max_new_tokens']:,} tokens.\nBLEU: {result['bleu']}"
        )
    return "\n".join(lines)
