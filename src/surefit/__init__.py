"""Fine-tune language models: a run either trains the model you asked for, or stops soon and says why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefit.api import check, evaluate, export, generate, train
    from surefit.config import Config
    from surefit.core.diagnoses import Diagnosis
    from surefit.core.events import Evaluated, Note, Saved, Started, Stepped, StopTraining
    from surefit.objectives import Objective
    from surefit.training.summary import Plan, Summary

__all__ = [
    "Config",
    "Diagnosis",
    "Evaluated",
    "Note",
    "Objective",
    "Plan",
    "Saved",
    "Started",
    "Stepped",
    "StopTraining",
    "Summary",
    "check",
    "evaluate",
    "export",
    "generate",
    "train",
]

# These are imported on first use, so that `--help` and each rank start without them.
_HOMES = dict.fromkeys(("check", "train", "evaluate", "generate", "export"), "api")
_HOMES |= {"Config": "config", "Plan": "training.summary", "Summary": "training.summary"}
_HOMES |= {"Objective": "objectives", "Diagnosis": "core.diagnoses"} | dict.fromkeys(
    ("Evaluated", "Note", "Saved", "Started", "Stepped", "StopTraining"), "core.events"
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'surefit' has no attribute {name!r}")
    return getattr(import_module(f"surefit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
