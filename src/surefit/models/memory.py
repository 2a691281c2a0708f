"""Chooses the micro-batch budget and recomputation from the memory that the device has."""

from dataclasses import dataclass

from surefit.config import TrainConfig
from surefit.models.language import LanguageModel

# Beyond these, a larger micro-batch is no faster. On a CPU it is slower: activations fall out of the cache.
ENOUGH_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 16384}
# Beyond this, fewer tokens at a time are cheaper than computing every layer twice.
WORTH_RECOMPUTING_BELOW = {"cpu": 256, "mps": 512, "cuda": 2048}
OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "adafactor": 0, "sgd": 4}
USABLE_SHARE = 0.75


@dataclass(frozen=True)
class Fit:
    micro_batch_tokens: int
    recompute: bool


def fit(model: LanguageModel, train: TrainConfig, optimizer: str, longest: int) -> Fit:
    """Goes by the device's size, not by what is free at the moment, so that a resumed run cuts its steps alike."""
    kind = model.hardware.device.type
    weights = sum(parameter.nbytes for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.trainable().values())
    # A gradient, the optimizer's state, and the copy that autocast makes.
    free = model.hardware.memory * USABLE_SHARE - weights - trained * (4 + OPTIMIZER_BYTES[optimizer] + 2)
    layers, per_layer, kept = _activation_bytes(model)
    asked = train.micro_batch_tokens
    needed = max(longest, WORTH_RECOMPUTING_BELOW[kind] if asked == "auto" else asked)
    recompute = train.recompute
    if recompute == "auto":
        recompute = needed * layers * per_layer > free and model.base.supports_gradient_checkpointing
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
