import json
from typing import Annotated, Any

import typer

from surefit.cli.exit_status import reported
from surefit.cli.options import Overrides, RunName, TrustRemoteCode


def evaluate(
    run: RunName,
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(help="Rows with answers, in place of the run's held-out ones.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many prompts each model answers.")] = 200,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. Unset, it follows the references.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores and every answer as JSON.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score the run's model beside its base, on held-out rows."""
    with reported() as terminal:
        from surefit.commands import evaluate
        from surefit.training.trained_model import TrainedModel

        asked = evaluate.Request(data, overrides or [], limit, max_new_tokens)
        result = evaluate.evaluate(TrainedModel.find(run, trust_remote_code), asked, terminal)
    print(json.dumps(result) if as_json else _table(result))


def _table(result: dict[str, Any]) -> str:
    width = max(map(len, result["scores"]), default=0)
    lines = [f"{'':<{width}}{'base':>10}{'run':>10}"]
    for name, sides in result["scores"].items():
        cells = (f"{sides[side]:>10.4f}" if side in sides else f"{'-':>10}" for side in ("base", "run"))
        lines.append(f"{name:<{width}}" + "".join(cells))
    if result.get("examples"):
        lines.append(f"\nThe loss is on {result['examples']:,} examples.")
    if "bleu" in result:
        lines.append(
            f"The scores below it are out of 100, on {len(result['answers']):,} greedy answers of up to "
            f"{result['max_new_tokens']:,} tokens.\nBLEU: {result['bleu']}"
        )
    return "\n".join(lines)
