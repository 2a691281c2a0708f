from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import Overrides, StageType
from surefit.core.diagnoses import Diagnosis


def convert(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="An axolotl, DeepSpeed, accelerate or ChatLLaMA config.")
    ] = None,
    overrides: Overrides = None,
    stage: StageType = None,
    as_page: Annotated[bool, typer.Option("--page", help="Print how every key is converted, as Markdown.")] = False,
) -> None:
    """Convert another tool's config, and say what happened to each key."""
    from surefit import compat
    from surefit.compat.reference_page import page
    from surefit.compat.yaml_output import as_yaml
    from surefit.config.stages import has_stages

    with exit_on_error() as terminal:
        if as_page:
            print(page())
            return
        if not file:
            raise Diagnosis("bad-config", "no file was given", help="name one, as in: surefit convert axolotl.yml")
        draft = compat.read(file)
        if has_stages(draft) and compat.tool_of(draft) == compat.OURS:
            raise Diagnosis("bad-config", f"{file} is a surefit config already")
        converted = compat.convert(draft, overrides or [], stage, allow_missing_files=True)
        for note in converted.notes:
            terminal(note)
        text = as_yaml(converted, is_fragment=compat.tool_of(draft) in ("DeepSpeed", "accelerate"))
    print(text, end="")
