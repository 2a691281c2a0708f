"""Using a finished run: asking its model, and exporting it."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from surefit.checkpoints.atomic import new_folder
from surefit.checkpoints.merging import merge
from surefit.config import Config
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note
from surefit.models.generation import answer, answer_text, prompt_ids
from surefit.models.hardware import choose_hardware
from surefit.models.trained import Located, is_adapter, model_of, open_trained, stored_architecture
from surefit.training.folder import RunFolder


@dataclass(frozen=True)
class Finished(Located):
    """A model, with the config that trained it if it lies in a run."""

    config: Config | None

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
            name = str(path) if path.exists() else name
            return cls(name, model_of(name, None).with_values(trust_remote_code=trust_remote_code), None)
        if not run.model.is_dir():
            hint = f"finish it with: surefit train {run.path / 'config.yaml'}"
            raise Diagnosis("model-not-found", f"{run.path} has not exported a model yet", help=hint)
        config = run.config()
        # A run folder may come from someone else, so its config alone does not let remote code run.
        weights = model_of(str(run.model), config.model).with_values(trust_remote_code=trust_remote_code)
        return cls(str(run.model), weights, config)

    def generate(self, prompt: str, max_new_tokens: int, temperature: float, seed: int, emit: Emit) -> str:
        architecture = stored_architecture(self.name, self.weights)
        if architecture.scores:
            hint = "name it in objective.rewards, to train a policy against it"
            raise Diagnosis(
                "bad-prompt", f"{self.name} is a reward model: it scores answers, and writes none", help=hint
            )
        hardware = choose_hardware(stored_as=architecture.stored_dtype)
        if self.config and self.config.train.precision == "fp32":
            hardware = choose_hardware(precision="fp32")
        trained = open_trained(self.name, self.weights, hardware, hardware.dtype, emit)
        ids = prompt_ids(trained.tokenizer, prompt, self.config.data if self.config else None)
        torch.manual_seed(seed)
        new = answer(
            trained.network, trained.architecture, hardware, ids, trained.stop_tokens, max_new_tokens, temperature
        )
        if len(new) == max_new_tokens:
            emit(Note(f"the answer was cut at --max-new-tokens {max_new_tokens}", warning=True))
        return answer_text(trained.tokenizer, new)

    def export(self, destination: Path, merged: bool, precision: str, emit: Emit) -> None:
        source = Path(self.name)
        if not source.is_dir():
            raise Diagnosis("model-not-found", f"there is no run at {self.name}")
        if destination.exists() and (destination.is_file() or any(destination.iterdir())):
            raise Diagnosis("output-in-use", f"{destination} is not empty", help="name a new folder")
        if source.resolve() in destination.resolve().parents:
            raise Diagnosis("output-in-use", f"{destination} lies inside the model that it would hold")
        merged = merged and is_adapter(source)
        if precision != "fp32" and not merged:
            raise Diagnosis("cannot-merge", "--precision applies only when an adapter is merged")
        with new_folder(destination.resolve()) as folder:
            if merged:
                difference = merge(source, folder, self.weights, precision, emit)
                emit(Note(f"merged; reloaded, its loss differs from that of base and adapter by {difference:.0e}"))
            else:
                shutil.copytree(source, folder, dirs_exist_ok=True)
                if is_adapter(source):
                    emit(Note("this is an adapter, which needs its base model; --merge makes one that does not"))
