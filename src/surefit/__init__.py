"""Fine-tune language models: a run either trains the model you asked for, or stops soon and says why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefit.api import check, train
    from surefit.config import Config
    from surefit.diagnoses import Diagnosis
    from surefit.training.summary import Plan, Summary

__all__ = ["Config", "Diagnosis", "Plan", "Summary", "check", "train"]


def __getattr__(name: str) -> Any:
    """On first use, so that `--help` and each rank start without them."""
    if name not in __all__:
        raise AttributeError(f"module 'surefit' has no attribute {name!r}")
    return getattr(import_module("surefit.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
