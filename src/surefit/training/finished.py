"""Finds the model that a name stands for: a run's, a folder, or one on the Hub."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from surefit.config import Config
from surefit.diagnoses import Diagnosis, nearest_path
from surefit.models.trained import Located, is_adapter, model_of
from surefit.training.folder import RunFolder


@dataclass(frozen=True)
class Finished(Located):
    """A model, with the config that trained it if it lies in a run."""

    config: Config | None = None
    run: RunFolder | None = None  # if its records are of this model

    @classmethod
    def find(cls, name: str, trust_remote_code: bool) -> Self:
        path = Path(name).expanduser()
        if stage := RunFolder(path).summary().get("stage"):  # its last, once all are done
            path /= stage
        run = RunFolder(
            path.resolve().parent if path.resolve().name == "model" and not RunFolder(path).holds_run else path
        )
        if not run.holds_run:
            if path.is_dir() and not (is_adapter(path) or (path / "config.json").is_file()):
                raise Diagnosis("model-not-found", f"{name} is neither a finished run nor a model folder")
            if not path.exists() and "/" in name and any(RunFolder(each).holds_run for each in path.parent.glob("*")):
                raise Diagnosis("model-not-found", f"there is no run at {name}", help=nearest_path(path))
            name = str(path) if path.exists() else name
            return cls(name, model_of(name, None).with_values(trust_remote_code=trust_remote_code))
        hint = f"finish it with: surefit train {shlex.quote(str(run.config_file))}"
        if not run.model.is_dir():
            raise Diagnosis("model-not-found", f"{run.path} has not exported a model yet", help=hint)
        is_current = run.summary().get("status") == "done"
        if not is_current and path.resolve() != run.model.resolve():
            message = f"{run.path} has trained on since it exported its model, and is not done"
            raise Diagnosis("model-not-found", message, help=f"{hint}\nor name {run.model}, for the earlier model")
        config = run.config()
        # A run folder may come from someone else, so its config alone does not let remote code run.
        weights = model_of(str(run.model), config.model).with_values(trust_remote_code=trust_remote_code)
        return cls(str(run.model), weights, config, run if is_current else None)
