"""Opens a model folder with plain `transformers` and `peft`, as a user's own code would."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import GenerationConfig

from surefit.config import ModelConfig
from surefit.data.examples import Example
from surefit.data.vocabulary import load_tokenizer
from surefit.events import Emit
from surefit.events.gate import Gate
from surefit.kernels.loss import plain_losses
from surefit.models.adapters import stored_config, was_made_for
from surefit.models.architecture import Architecture, read_architecture
from surefit.models.hardware import Hardware
from surefit.models.loading import load_base, make_room, set_training
from surefit.models.scattering import Scatter


@dataclass(frozen=True)
class Trained:
    network: Any
    tokenizer: Any
    architecture: Architecture
    hardware: Hardware
    stop_tokens: list[int]

    @torch.no_grad()
    def losses(self, examples: list[Example]) -> Tensor:
        """Each token's loss, one example at a time, from the model's own logits."""
        each = []
        for example in examples:
            ids, labels = (
                torch.from_numpy(x).long()[None].to(self.hardware.device) for x in (example.input_ids, example.labels)
            )
            with self.hardware.autocast():
                logits = self.network(input_ids=ids, attention_mask=torch.ones_like(ids), labels=labels).logits[0]
            if not example.encoder_decoder:
                logits = logits[-len(example.labels) - 1 : -1]  # a soft prompt lets the first token be predicted too
            each.append(plain_losses(logits, labels[0, labels.shape[1] - len(logits) :], 0.0))
        return torch.cat(each).cpu()


def is_adapter(name: str | Path) -> bool:
    return Path(name, "adapter_config.json").is_file()


def model_of(name: str, trained_from: ModelConfig | None) -> ModelConfig:
    """The weights to load for this folder: its own, or its adapter's base as it was set up for training."""
    if not is_adapter(name):
        return ModelConfig(name=name, trust_remote_code=bool(trained_from and trained_from.trust_remote_code))
    stored = stored_config(name)
    base = {"name": stored.base_model_name_or_path, "revision": stored.revision}
    return trained_from.with_values(**base) if trained_from else ModelConfig(**base)


def open_trained(
    name: str, model: ModelConfig, hardware: Hardware, dtype: torch.dtype, emit: Emit, scatter: Scatter | None = None
) -> Trained:
    architecture = read_architecture(model)
    tokenizer = load_tokenizer(name, trust_remote_code=model.trust_remote_code)
    network = load_base(model, architecture, hardware, dtype, scatter or Scatter(), Gate(["unused-weights"], emit))
    if is_adapter(name):
        if was_made_for(name, len(tokenizer)):
            make_room(network, len(tokenizer))
        if Path(name, "generation_config.json").is_file():
            network.generation_config = GenerationConfig.from_pretrained(name)
        network = peft.PeftModel.from_pretrained(network, name, torch_device=str(hardware.device))
        set_training(network, False)
    return Trained(network, tokenizer, architecture, hardware, stop_tokens_of(network) or [tokenizer.eos_token_id])


def stop_tokens_of(network: Any) -> list[int]:
    stops = network.generation_config.eos_token_id
    return [stops] if isinstance(stops, int) else list(stops or [])
