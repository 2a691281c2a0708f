"""Recognizes out-of-memory errors, and turns them into a diagnosis."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surefit.core.diagnoses import Diagnosis, describe

# Only CUDA has an error type for it. Other backends raise a RuntimeError with one of these.
OOM_PHRASES = ("can't allocate memory", "Cannot allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    has_phrase = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in OOM_PHRASES)
    return has_phrase or isinstance(error, torch.OutOfMemoryError | MemoryError)


def out_of_memory(saw: str, at: str = "") -> Diagnosis:
    hint = (
        "set train.recompute to true, or take a layout from `surefit plan`: neither changes the result\n"
        "failing that, lower data.max_length, or use an adapter with model.quantize"
    )
    return Diagnosis("out-of-memory", "the device ran out of memory", at=at, saw=saw, help=hint)


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory(describe(error)) from error
        raise
