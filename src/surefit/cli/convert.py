from typing import Annotated

import typer

from surefit.cli.exit_status import reported
from surefit.cli.options import Overrides, StageType
from surefit.core.diagnoses import Diagnosis


def convert(
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="axolotl's, DeepSpeed's, accelerate's or ChatLLaMA's.")
    ] = None,
    overrides: Overrides = None,
    stage: StageType = None,
    as_page: Annotated[bool, typer.Option("--page", help="Print the fate of every key, as Markdown.")] = False,
) -> None:
    """Print another tool's config as ours, and what became of each key."""
    from surefit import compat
    from surefit.compat.reference_page import page
    from surefit.compat.yaml_output import as_yaml
    from surefit.config.stages import has_stages

    with reported() as terminal:
        if as_page:
            print(page())
            return
        if not file:
            raise Diagnosis("bad-config", "there is no file to convert", help="as: surefit convert axolotl.yml")
        draft = compat.read(file)
        if has_stages(draft) and compat.tool_of(draft) == compat.OURS:
            raise Diagnosis("bad-config", f"{file} is a surefit config already")
        converted = compat.convert(draft, overrides or [], stage, keeps_missing=True)
        for note in converted.notes:
            terminal(note)
        text = as_yaml(converted, is_fragment=compat.tool_of(draft) in ("DeepSpeed", "accelerate"))
    print(text, end="")
