"""Registers the commands. Each imports heavy libraries only when it runs, so that --help is fast."""

from importlib import import_module
from typing import Annotated

import typer

# Each is the function of that name in the module of that name. --help lists them in this order.
COMMANDS = "init train sweep report evaluate chat generate export push check data plan verify convert explain schema"

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"help_option_names": ["--help", "-h"]},
)
for name in COMMANDS.split():
    command = getattr(import_module(f"surefit.cli.{name}"), name)
    app.command("eval" if name == "evaluate" else name, short_help=command.__doc__)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(version("surefit"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune language models. A run either trains the model you asked for, or stops soon and says why."""
