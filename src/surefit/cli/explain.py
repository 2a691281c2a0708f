import textwrap
from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.core.diagnoses import Diagnosis, nearest


def explain(
    code: Annotated[str | None, typer.Argument(metavar="CODE", help="The name in error[CODE].")] = None,
    as_page: Annotated[bool, typer.Option("--page", help="Print every code in full, as Markdown.")] = False,
) -> None:
    """Explain an error code, or list all the codes."""
    from surefit.core.codes import codes, page

    name = (code or "").strip().lower().removeprefix("error[").removeprefix("warning[").rstrip("]:").replace("_", "-")
    with exit_on_error():
        if as_page:
            print(page())
        elif code is None:
            print("\n".join(f"{known.name:<18}{known.cause}" for known in codes().values()))
        elif name in codes():
            paragraphs = f"{name}: {codes()[name].explanation()}".split("\n\n")
            print("\n\n".join(textwrap.fill(text, 100, break_on_hyphens=False) for text in paragraphs))
        else:
            match = nearest(name, codes())
            hint = f"did you mean {match}?" if match else "`surefit explain` lists them"
            raise Diagnosis("bad-config", f"there is no error code {code}", help=hint)
