"""The arguments that several commands take."""

from typing import Annotated

import typer

ConfigFile = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML config: ours, axolotl's or ChatLLaMA's.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides by dotted key, as train.steps=10.")
]
StageType = Annotated[
    str | None, typer.Option("--type", "-t", metavar="ACTOR|REWARD|RL|ALL", help="The stages of a ChatLLaMA config.")
]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's output folder, or a model folder.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run code that comes with the model.")]
NEW_TOKENS = 256
MaxNewTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 is greedy.")]
Seed = Annotated[int, typer.Option(min=0, help="For sampling.")]
Merge = Annotated[bool, typer.Option("--merge", help="Fold a LoRA adapter into its base model.")]
