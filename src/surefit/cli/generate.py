import sys
from typing import Annotated

import typer

from surefit.cli.reporting import RunName, TrustRemoteCode, reported
from surefit.events.terminal import printable


def generate(
    run: RunName,
    prompt: Annotated[str, typer.Option(help="What to ask. It is put into the training template.")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="For sampling.")] = 0,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Print the model's answer to a prompt."""
    with reported() as terminal:
        from surefit.training.using import Finished

        text = Finished.find(run, trust_remote_code).generate(prompt, max_new_tokens, temperature, seed, terminal)
    print(printable(text) if sys.stdout.isatty() else text)
