"""The table of commands. Each imports what is heavy only when it runs."""

from collections.abc import Callable
from typing import Annotated

import typer

from surefit.cli import (
    chat,
    check,
    convert,
    data,
    evaluate,
    explain,
    export,
    generate,
    init,
    plan,
    push,
    report,
    schema,
    train,
    verify,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"help_option_names": ["--help", "-h"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "init": init.init,
    "train": train.train,
    "report": report.report,
    "eval": evaluate.evaluate,
    "chat": chat.chat,
    "generate": generate.generate,
    "export": export.export,
    "push": push.push,
    "check": check.check,
    "data": data.data,
    "plan": plan.plan,
    "verify": verify.verify,
    "convert": convert.convert,
    "explain": explain.explain,
    "schema": schema.schema,
}
for name, command in COMMANDS.items():
    app.command(name, short_help=command.__doc__)(command)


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
