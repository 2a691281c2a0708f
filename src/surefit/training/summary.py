"""A run's verdict."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Summary:
    """What `surefit.train` returns for a run that is done. The same, and more, is in `summary.json`."""

    status: str
    step: int
    output: Path
    eval_loss: float | None  # of the exported model

    @property
    def model(self) -> Path:
        return self.output / "model"
