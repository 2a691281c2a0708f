"""`torch.compile` for the element-wise parts of the kernels, each of which then makes one pass over memory.

They are small and take any shape, so a run compiles each a few times at most, and no engine sees a compiled module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass
class Switch:
    on: bool = False


compiling = Switch()


def compilable(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    compiled = cache(lambda: torch.compile(function, dynamic=True))

    @wraps(function)
    def dispatch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (compiled() if compiling.on else function)(*args, **kwargs)

    return dispatch
