import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import Overrides
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a folder.")],
    data: Annotated[str, typer.Argument(metavar="DATA", help="A file, folder, glob or Hub id.")],
    overrides: Overrides = None,
    file: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this new file instead of stdout.")
    ] = None,
) -> None:
    """Write a config that suits a model, its data and this machine."""
    with exit_on_error() as terminal:
        if file and file.exists():
            raise Diagnosis("output-in-use", f"{file} already exists", help="remove it, or name another file with -o")
        from surefit.checkpoint.atomic import write_text
        from surefit.commands.init.config_yaml import as_yaml
        from surefit.commands.init.suggest import suggest_config

        text = as_yaml(suggest_config(model, data, overrides or [], terminal), terminal)
        if file:
            write_text(file, text, makes_folder=True)
            terminal(Note(f"next: surefit train {shlex.quote(str(file))}"))
        elif sys.stdout.isatty():
            terminal(Note("add `-o run.yml` to save this, then: surefit train run.yml"))
    print(f"{file}\n" if file else text, end="")
