"""Loads a function or class that a config names, as FILE.py:NAME or MODULE:NAME."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from surefit.core.diagnoses import Diagnosis, describe, nearest


def load_named(spec: str, code: str) -> Callable[..., Any]:
    """Import it, or raise a diagnosis with this code."""
    where, _, name = spec.rpartition(":")
    path = Path(where).expanduser()
    is_file = path.suffix == ".py"
    folder = str(path.resolve().parent if is_file else Path.cwd())
    sys.path += [folder] * (folder not in sys.path)  # so that it finds the modules beside it
    # No bytecode is left for those modules: Python would take it after an edit of the same size in the same second.
    writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        names = vars(_module_at(path.resolve(), path.read_bytes()) if is_file else importlib.import_module(where))
    except (Exception, SystemExit) as error:
        raise Diagnosis(code, f"cannot import {where}", at=place_of(error), saw=describe(error)) from error
    finally:
        sys.dont_write_bytecode = writes_none
    if not callable(names.get(name)):
        match = nearest(name, [known for known, value in names.items() if callable(value)])
        raise Diagnosis(
            code, f"{where} has no function or class {name}", help=f"did you mean {match}?" if match else ""
        )
    return names[name]


def file_of(spec: str) -> Path:
    """Return the file that holds it. One that is named by its module must have been imported."""
    where = spec.rpartition(":")[0]
    return Path(getattr(sys.modules.get(where), "__file__", None) or where).expanduser().resolve()


def digest_of_code(spec: str) -> str:
    """Digest its file, if it is named by one. Checkpoints hold this digest, so it must not change."""
    is_file = spec.rpartition(":")[0].endswith(".py")
    return hashlib.sha256(file_of(spec).read_bytes() if is_file else b"").hexdigest()


@cache
def _module_at(path: Path, content: bytes) -> Any:
    """Run once for each content, however many of its functions are used.

    From that content, since Python's cached bytecode misses an edit of the same size within the same second.
    """
    spec = importlib.util.spec_from_file_location(f"surefit_user_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(content, path, "exec"), vars(module))
    return module


def place_of(error: BaseException) -> str:
    """The innermost line that is the user's own."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    libraries = sys.prefix, sys.base_prefix, str(Path(__file__).parents[1])
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, "<"))]
    return f"{own[-1].filename} line {own[-1].lineno}" if own else ""
