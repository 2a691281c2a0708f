"""Lists every training that a model has had, in a form that is safe to publish: no rows and no local paths."""

import re
from pathlib import Path
from typing import Any

from surefit.config import HUB_ID, Config
from surefit.models.manifest import Manifest
from surefit.training.run_folder import RunFolder


def training_history(config: Config, steps: int, seen: tuple[Path, ...] = ()) -> list[dict[str, Any]]:
    """Return the trainings of the base and of a continued adapter, the earliest first, and then this one."""
    continued = config.adapter and config.adapter.init_from
    earlier = _trainings_in(config.model.name, seen)
    if continued:
        earlier = _trainings_in(continued, seen) or [*earlier, {"adapter": public_name(continued)}]
    systems = (config.data.for_source(source).system for source in config.data.train)
    current = {
        "base": public_name(config.model.name),
        "objective": config.objective.public_type,
        "method": config.adapter.type if config.adapter else "full",
        "data": [public_name(source.path) for source in config.data.train],
        "steps": steps,
        "system": list(dict.fromkeys(filter(None, systems))),
    }
    return [*earlier, current]


def _trainings_in(name: str, seen: tuple[Path, ...]) -> list[dict[str, Any]]:
    if manifest := Manifest.read(name):
        return manifest.trainings
    folder = Path(name).resolve()
    run = RunFolder(folder.parent)  # format-1 runs wrote no manifest
    if folder != run.model or folder in seen or not (steps := run.summary().get("exported_step")):
        return []
    return training_history(run.config(), steps, (*seen, folder))


def public_name(name: str) -> str:
    """Return a Hub id unchanged, and only the last part of a path or a URL."""
    is_on_hub = re.fullmatch(HUB_ID, name) and not Path(name).exists() and not re.search(r"\.[a-z]+$", name)
    if "://" in name:
        return Path(re.split(r"[?#]", name)[0]).name.rpartition("@")[2]
    return name if is_on_hub else Path(name).name
