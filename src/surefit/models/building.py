"""From a config to a model that is ready to train."""

from contextlib import nullcontext
from pathlib import Path

import torch

from surefit.config import Config, LoraAdapter
from surefit.data.vocabulary import Vocabulary
from surefit.events.gate import Gate
from surefit.models.adapters import attach
from surefit.models.architecture import Architecture
from surefit.models.hardware import Hardware
from surefit.models.language import LanguageModel
from surefit.models.loading import load_base, make_room, text_side
from surefit.models.model import Model
from surefit.models.scattering import Scatter
from surefit.models.scoring import ScoreModel


def weights_dtype(config: Config, hardware: Hardware) -> torch.dtype:
    """Weights that are trained stay in fp32, so that no update is lost to rounding; frozen ones need not."""
    return hardware.dtype if config.adapter else torch.float32


def build_model(
    config: Config, architecture: Architecture, vocabulary: Vocabulary, hardware: Hardware, scatter: Scatter, gate: Gate
) -> Model:
    torch.manual_seed(config.train.seed)
    network = load_base(
        config.model, architecture, hardware, weights_dtype(config, hardware), scatter, gate, new_head=True
    )
    make_room(network, vocabulary.table_size)
    if Path(config.model.name).is_dir():
        # An adapter records its base model, and is loaded from other working directories.
        network.name_or_path = network.config.name_or_path = str(Path(config.model.name).resolve())
    if config.adapter:
        adapter = config.adapter
        reads_weights = isinstance(adapter, LoraAdapter) and (adapter.dora or adapter.modules_to_save)
        with scatter.adaptable(network) if reads_weights else nullcontext():
            network = attach(network, adapter, architecture, vocabulary, gate.emit)
        network.active_peft_config.revision = config.model.revision
    else:
        for layer in set(network.modules()) - text_side(network, architecture):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
    for parameter in network.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return (ScoreModel if architecture.scores else LanguageModel)(
        network, architecture, hardware, config.virtual_tokens
    )
