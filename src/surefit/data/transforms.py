"""The user's own function, applied to each row before its format is recognised."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from surefit.data.rows import Row
from surefit.data.user_code import named_function, place_of
from surefit.diagnoses import Diagnosis, describe

CALL = (
    "a transform takes a row, and perhaps `tokenizer`, and returns the columns to set; NAME() returns such a function"
)


class Transform:
    def __init__(self, spec: str, tokenizer: Any) -> None:
        self._spec = spec
        function = named_function(spec.removesuffix("()"), "bad-config")
        file = inspect.getsourcefile(inspect.getmodule(function) or function)
        self.digest = hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else ""
        self._removed: Any = []
        if spec.endswith("()"):  # such a maker takes settings, and may also return those of `Dataset.map`
            made = self._called(partial(function, {}), "")
            function, options = made if isinstance(made, tuple) else (made, {})
            self._removed = options.get("remove_columns") or []
        if not callable(function):
            raise Diagnosis("bad-config", f"{spec} did not return a function", help=CALL)
        takes_tokenizer = "tokenizer" in inspect.signature(function).parameters
        self._function = partial(function, tokenizer=tokenizer) if takes_tokenizer else function

    def __call__(self, rows: Iterable[Row]) -> Iterator[Row]:
        for values, place in rows:
            if isinstance(values, dict):
                changed = self._called(partial(self._function, dict(values)), f" on {place}")
                if not isinstance(changed, Mapping):
                    message = f"{self._spec} did not return columns on {place}"
                    raise Diagnosis("bad-config", message, saw=repr(changed)[:200], help=CALL)
                removed = values if self._removed == "__all__" else self._removed
                values = {name: value for name, value in values.items() if name not in removed} | dict(changed)
            yield Row(values, place)

    def _called(self, call: Callable[[], Any], where: str) -> Any:
        try:
            return call()
        except (Exception, SystemExit) as error:
            message = f"{self._spec} failed{where}"
            raise Diagnosis("bad-config", message, at=place_of(error), saw=describe(error), help=CALL) from error
