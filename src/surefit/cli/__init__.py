"""The command line. Each command imports what is heavy only when it runs."""

import typer

from surefit.cli import data, export, generate, train

app = typer.Typer(
    help="Fine-tune language models. A run either trains the model you asked for, or stops soon and says why.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train.train, data.data, generate.generate, export.export):
    app.command()(command)


def main() -> None:
    app(prog_name="surefit")
