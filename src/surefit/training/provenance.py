"""Records the models that a run began from, refuses them if they change, and pins a Hub id to its commit."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from surefit.config import Config, ModelConfig
from surefit.core.diagnoses import Diagnosis
from surefit.models.identity import OTHER_WEIGHTS, Identity, download_weights, hub_commit, is_commit
from surefit.models.load import weights_digest
from surefit.models.saved_model import ModelSource, is_adapter
from surefit.models.stored_adapters import stored_config
from surefit.models.weight_files import require_weights, tensors_digest
from surefit.training.run_folder import RunFolder

Origin = dict[str, Any]


def origin_of(config: Config, asked_revision: str | None, others: dict[str, ModelSource]) -> Origin:
    """Identify the models of a run that has loaded them. `others` are its reward models and its critic."""
    continued = config.adapter and config.adapter.init_from
    return {
        "base": asdict(Identity.of(config.model)),
        "revision": asked_revision,
        "adapter": tensors_digest(Path(continued)) if continued and is_adapter(continued) else None,
        "others": {name: asdict(Identity.of(each.weights)) for name, each in others.items()},
    }


def recorded_origin(folder: RunFolder) -> Origin:
    """Format-1 runs recorded only `frozen_weights`, a digest of samples. A run that has not saved has no record."""
    if found := folder.summary().get("origin"):
        return found
    found = {}
    for run in folder.checkpoint_records():
        with suppress(KeyError):
            found = (run.get("origin") or {"frozen_weights": run["frozen_weights"]}) | found
    return found


def base_changes(origin: Origin, model: ModelConfig, training: bool = False) -> list[str]:
    if "base" in origin:
        return Identity(**origin["base"]).changes(model, training)
    if not origin.get("frozen_weights") or model.init == "random":
        return []
    require_weights(download_weights(model))
    return [OTHER_WEIGHTS] * (weights_digest(model) != origin["frozen_weights"])


def require_same_start(origin: Origin, config: Config, training: bool) -> None:
    """Refuse a base, or an adapter that the run continued, that has changed since the run began."""
    hint = "restore it" + ", or set output to a new folder" * training
    if changes := base_changes(origin, config.model, training):
        raise model_changed(config.model.name, changes, hint)
    continued = config.adapter and config.adapter.init_from
    if continued and origin.get("adapter") and tensors_digest(Path(continued)) != origin["adapter"]:
        raise model_changed(continued, [OTHER_WEIGHTS], hint)


def require_same_companions(origin: Origin, others: dict[str, ModelSource]) -> None:
    for name, was in origin.get("others", {}).items():
        if name in others and (changes := Identity(**was).changes(others[name].weights)):
            raise model_changed(name, changes, "restore it, or set output to a new folder")


def model_changed(name: str, changes: list[str], hint: str) -> Diagnosis:
    message = f"{name} is not the model that the training began from"
    return Diagnosis("run-changed", message, saw="\n".join(changes[:8]), help=hint)


def with_pinned_revision(config: Config, folder: RunFolder) -> Config:
    """Return the config with a Hub model's commit in `model.revision`.

    That is the commit that the run began from, or else that of the adapter which it continues, or else the latest.
    """
    model, commit = config.model, None
    if Path(model.name).is_dir() or is_commit(model.revision):
        return config
    continued = config.adapter and config.adapter.init_from
    if definition := folder.definition():
        begun = definition["config"]["model"]
        is_as_begun = begun["name"] == model.name and model.revision in (None, recorded_origin(folder).get("revision"))
        if not (is_as_begun and is_commit(begun["revision"])):
            return config
        commit = begun["revision"]
    elif continued and is_adapter(continued) and not model.revision:
        stored = stored_config(continued)
        commit = stored.revision if stored.base_model_name_or_path == model.name else None
    if not is_commit(commit):
        try:
            commit = hub_commit(model)
        except Diagnosis:
            return config  # reading the model's architecture comes next, and gives a better error
    return config.with_values(model=model.with_values(revision=commit or model.revision))
