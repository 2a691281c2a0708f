"""Loads a function that a config names, as FILE.py:NAME or MODULE:NAME."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from surefit.core.diagnoses import Diagnosis, describe, nearest


def named_function(spec: str, code: str) -> Callable[..., Any]:
    """`code` is that of the diagnosis, if there is none."""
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
        raise Diagnosis(code, f"{where} has no function {name}", help=f"did you mean {match}?" if match else "")
    return names[name]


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
