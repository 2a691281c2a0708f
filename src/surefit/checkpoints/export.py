"""Writes the trained model in the standard format, and proves that what was written is that model."""

import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils import cached_file

from surefit.config import ModelConfig
from surefit.data.examples import Example
from surefit.diagnoses import Diagnosis
from surefit.events import Emit
from surefit.models.architecture import Architecture
from surefit.models.hardware import Hardware
from surefit.models.language import LanguageModel
from surefit.models.loading import no_progress_bars
from surefit.models.proofs import loss_error, not_finite, tolerance
from surefit.models.trained import model_of, open_trained, stop_tokens_of

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
PROBE_CHAT = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is 4."}]


@dataclass(frozen=True)
class Likeness:
    """Enough of a model to know it again once it has been freed, so that two are never in memory."""

    examples: list[Example]
    losses: Tensor
    checksums: dict[str, int]
    chat_ids: list[int]
    tolerance: float
    hardware: Hardware
    dtype: torch.dtype


def write_model(
    folder: Path,
    model: LanguageModel,
    source: ModelConfig,
    tokenizer: Any,
    stop_tokens: list[int],
    examples: list[Example],
) -> Likeness:
    """Leaves the model on the plain path, which is the one that the reloaded model will take."""
    model.eval().make_plain()
    with torch.no_grad():
        losses = torch.cat([model([example]).each for example in examples]).cpu()
    if not losses.isfinite().all():
        raise not_finite(model.hardware.precision, "the loss of the trained model", examples)
    base = model.base
    base.generation_config.eos_token_id = list(dict.fromkeys(stop_tokens + stop_tokens_of(base)))
    for role in source.special_tokens.keys() - {"unk_token", "eos_token"}:
        setattr(base.generation_config, f"{role}_id", getattr(tokenizer, f"{role}_id"))
    save_standard(folder, model.network, tokenizer, source)
    checksums = {name: _checksum(parameter) for name, parameter in model.trainable().items()}
    dtype = torch.float32 if model.network is base else model.hardware.dtype
    return Likeness(examples, losses, checksums, _chat_ids(tokenizer), tolerance(model), model.hardware, dtype)


def save_standard(folder: Path, network: Any, tokenizer: Any, source: ModelConfig) -> None:
    generation = network.generation_config
    with no_progress_bars():
        if isinstance(network, PeftModel):
            # The rows of new tokens are in the adapter; the rest of the embeddings is the base model's.
            network.save_pretrained(folder, save_embedding_layers=False)
        else:
            # transformers loads generation settings that it refuses to save, such as a temperature with no sampling.
            network.generation_config = GenerationConfig()
            network.save_pretrained(folder)
            network.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    for name in PROCESSOR_FILES if Architecture(network.config).multimodal else ():
        if found := cached_file(
            source.name, name, revision=source.revision, _raise_exceptions_for_missing_entries=False
        ):
            shutil.copyfile(found, folder / name)


def confirm_export(folder: Path, source: ModelConfig, likeness: Likeness, emit: Emit) -> float:
    """Returns the relative difference in loss between the trained model and the reloaded one."""
    reloaded = open_trained(str(folder), model_of(str(folder), source), likeness.hardware, likeness.dtype, emit)
    tensors = dict(reloaded.network.named_parameters(remove_duplicate=False))
    for name, checksum in likeness.checksums.items():
        # peft loads whole modules in the base model's precision, so those are compared through the loss alone.
        if name not in tensors or (tensors[name].dtype == torch.float32 and _checksum(tensors[name]) != checksum):
            raise mismatch(f"{name} {'differs' if name in tensors else 'is missing'}")
    if _chat_ids(reloaded.tokenizer) != likeness.chat_ids:
        raise mismatch("its tokenizer gives other tokens for a conversation")
    difference = loss_error(reloaded.losses(likeness.examples), likeness.losses)
    if not difference <= likeness.tolerance:
        raise mismatch(f"its token losses differ by {difference:.1e}, where rounding explains {likeness.tolerance:.0e}")
    return difference


def mismatch(saw: str, help: str = "the checkpoints are intact; please report this with the config") -> Diagnosis:
    return Diagnosis("export-mismatch", "the exported model, reloaded, is not the trained one", saw=saw, help=help)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().float().cpu().contiguous().numpy().data)


def _chat_ids(tokenizer: Any) -> list[int]:
    text = tokenizer.apply_chat_template(PROBE_CHAT, tokenize=False) if tokenizer.chat_template else "What is 2 + 2?"
    return tokenizer.encode(text)
