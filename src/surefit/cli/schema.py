import json
from typing import Annotated

import typer


def schema(
    as_page: Annotated[bool, typer.Option("--page", help="Print the config reference, as Markdown.")] = False,
) -> None:
    """Print the JSON Schema of a config, for an editor."""
    from surefit.config.json_schema import json_schema, page

    print(page() if as_page else json.dumps(json_schema(), indent=1))
