"""The command line. Each command imports what is heavy only when it runs."""

import sys

import typer

from surefit.cli import check, convert, data, explain, export, generate, plan, train, verify

app = typer.Typer(
    help="Fine-tune language models. A run either trains the model you asked for, or stops soon and says why.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    *(train.train, check.check, plan.plan, data.data, verify.verify, convert.convert),
    *(generate.generate, export.export, explain.explain),
):
    app.command()(command)


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].startswith(("--local_rank=", "--local-rank=")):
        del arguments[0]  # the deepspeed launcher adds it, and sets LOCAL_RANK too
    app(arguments, prog_name="surefit")
