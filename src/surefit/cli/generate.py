import sys
from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import NEW_TOKENS, MaxNewTokens, RunName, Seed, Temperature, TrustRemoteCode


def generate(
    run: RunName,
    prompt: Annotated[str, typer.Option(help="What to ask. It is put into the training template.")],
    max_new_tokens: MaxNewTokens = NEW_TOKENS,
    temperature: Temperature = 0.0,
    seed: Seed = 0,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Print the model's answer to a prompt."""
    with exit_on_error() as terminal:
        from surefit.commands.generate import Generator, Sampling
        from surefit.core.terminal import printable
        from surefit.training.trained_model import TrainedModel

        sampling = Sampling(max_new_tokens, temperature, seed)
        text = Generator(TrainedModel.find(run, trust_remote_code), sampling, terminal).answer(prompt)
    print(printable(text) if sys.stdout.isatty() else text)
