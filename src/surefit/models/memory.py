"""Chooses the micro-batch budget and recomputation from the memory that the device has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from surefit.config import Config
from surefit.diagnoses import Diagnosis, describe
from surefit.models.hardware import Hardware
from surefit.models.language import LanguageModel

# Beyond these, a larger micro-batch is no faster. On a CPU it is slower: activations fall out of the cache.
ENOUGH_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 16384}
# Beyond this, fewer tokens at a time are cheaper than computing every layer twice.
WORTH_RECOMPUTING_BELOW = {"cpu": 256, "mps": 512, "cuda": 2048}
OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "adafactor": 0, "sgd": 4}
USABLE_SHARE = 0.75
STATE_SHARE = 0.6


@dataclass(frozen=True)
class Fit:
    micro_batch_tokens: int
    recompute: bool


class Shares(NamedTuple):
    """The part of each that lies on one rank's device."""

    weights: float = 1.0
    gradients: float = 1.0
    optimizer: float = 1.0


def fits_one_device(parameters: int, config: Config, hardware: Hardware, memory: int) -> bool:
    """Whether a model of this size trains unsharded, with room left for activations."""
    if config.adapter:
        each = {"nf4": 0.6, "int8": 1.1, "none": hardware.dtype.itemsize}[config.model.quantize]
    else:
        each = 8 + OPTIMIZER_BYTES[config.optimizer.name] + 2 * (hardware.precision != "fp32")
    return parameters * each <= memory * STATE_SHARE


def fit(model: LanguageModel, config: Config, longest: int, memory: int, shares: Shares) -> Fit:
    """Goes by the device's size, not by what is free at the moment, so that a resumed run cuts its steps alike."""
    train = config.train
    kind = model.hardware.device.type
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.trainable().values())
    # A gradient, the optimizer's state, and the copy that autocast makes.
    each = 4 * shares.gradients + OPTIMIZER_BYTES[config.optimizer.name] * shares.optimizer + 2 * shares.weights
    free = memory * USABLE_SHARE - weights * shares.weights - trained * each
    layers, per_layer, kept = _activation_bytes(model)
    asked = train.micro_batch_tokens
    needed = max(longest, WORTH_RECOMPUTING_BELOW[kind] if asked == "auto" else asked)
    recompute = train.recompute
    if recompute == "auto":
        # Stacked experts, gathered for a block, stay in its saved tensors, and would add up to the whole model.
        keeps_experts = shares.weights < 1 and any(parameter.ndim == 3 for parameter in model.parameters())
        recompute = (needed * layers * per_layer > free or keeps_experts) and model.base.supports_gradient_checkpointing
    if asked != "auto":
        return Fit(asked, recompute)
    fitting = int(free / (layers * kept + 3 * per_layer if recompute else layers * per_layer))
    return Fit(max(128, min(ENOUGH_TOKENS[kind], fitting // 128 * 128)), recompute)


def _activation_bytes(model: LanguageModel) -> tuple[int, int, int]:
    """The number of layers, and for one token: what a layer saves, and what it saves under recomputation."""
    text = model.architecture.text
    width = getattr(text, "hidden_size", None) or model.base.get_input_embeddings().weight.shape[1]
    inner = getattr(text, "intermediate_size", None) or getattr(text, "d_ff", None) or 4 * width
    inner = (max(inner) if isinstance(inner, list) else inner) * (getattr(text, "num_experts_per_tok", None) or 1)
    size = model.hardware.dtype.itemsize
    layers = getattr(text, "num_hidden_layers", 32)
    logits = 0 if model.sliced else 12 * getattr(text, "vocab_size", 0) // layers
    return layers, 16 * width + (12 * width + 5 * inner) * size + logits, 4 * width + logits


@contextmanager
def memory_errors_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA has an error type for it.
        said = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
        if not (said or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise Diagnosis(
            "out-of-memory",
            "the device ran out of memory",
            saw=describe(error),
            help="lower train.micro_batch_tokens, set train.recompute to true, or shard with parallel.engine fsdp: "
            "none changes the result\nfailing that, lower data.max_length, or use an adapter with model.quantize",
        ) from error
