"""A file that another tool's file names."""

import os
from pathlib import Path

from surefit.compat.merged_settings import Claim, Ledger


def found(named: Claim) -> str:
    """From the working directory, as those tools read it; or else beside the file that names it."""
    path = os.path.expanduser(named.value)  # noqa: PTH111 - pathlib fails on an unknown user
    beside = Path(named.file).parent / path
    return str(beside) if not os.path.exists(path) and os.path.isfile(beside) else path  # noqa: PTH110, PTH113


def name_file(ledger: Ledger, key: str, named: Claim) -> None:
    """Two spellings of one path agree."""
    path, earlier = found(named), ledger.value(key)
    is_same = isinstance(earlier, str | os.PathLike) and os.path.realpath(earlier) == os.path.realpath(path)
    ledger.claim(key, named.giving(earlier if is_same else path))
