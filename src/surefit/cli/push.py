from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import Merge, TrustRemoteCode


def push(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's output, a model folder or a GGUF file.")],
    repository: Annotated[str, typer.Argument(metavar="USER/MODEL", help="The repository. It is created if needed.")],
    merge: Merge = False,
    public: Annotated[bool, typer.Option("--public", help="Make the repository public instead of private.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Upload a model to the Hugging Face Hub."""
    with exit_on_error() as terminal:
        from surefit.commands import push

        address = push.push(run, repository, merge, public, trust_remote_code, terminal)
    print(address)
