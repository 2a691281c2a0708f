"""Writes a model folder as a GGUF file, for llama.cpp, whose packages come without its converter."""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import safe_open
from transformers import GenerationConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from surefit.config import ModelConfig
from surefit.config.sections import as_list
from surefit.core.diagnoses import Diagnosis
from surefit.data.tokenization.chat_template import named_templates
from surefit.data.tokenization.vocabulary import load_tokenizer
from surefit.models.architecture import Architecture, read_architecture
from surefit.models.hardware import DTYPES
from surefit.models.weight_files import require_weights, tensor_shapes

FAMILIES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
FILE_TYPES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# Maps a tokenizer's pre-tokenization steps to llama.cpp's name for them.
PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_SPLIT % r"\p{N}{1,3}",): "llama-bpe",
    (_SPLIT % r"\p{N}",): "qwen2",
}


def require_convertible(architecture: Architecture, tokenizer: Any, is_adapter: bool) -> None:
    config = architecture.config
    if architecture.scores or config.model_type not in FAMILIES:
        reason = "a reward model" if architecture.scores else f"a {config.model_type} model"
    elif (rope := config.rope_parameters["rope_type"]) not in ("default", "llama3"):
        reason = f"{rope} scaling of the rotary embedding"
    elif config.hidden_act != "silu" or getattr(config, "use_sliding_window", False):
        reason = "a model with a sliding window, or an activation other than SiLU"
    elif architecture.stored_quantization and not is_adapter:
        reason = "quantized weights"
    elif not _pre_tokenizer(tokenizer):
        reason = "this kind of tokenizer"
    else:
        return
    hint = "export a folder with --merge, and give it to convert_hf_to_gguf.py in llama.cpp's source"
    raise Diagnosis("unsupported", f"surefit cannot write {reason} as GGUF", help=hint)


def write_gguf(folder: Path, path: Path, name: str, precision: str) -> None:
    """Only one tensor is in memory at a time. The writer keeps the rest in a temporary file."""
    architecture = read_architecture(ModelConfig(name=str(folder)))
    _require_all_tensors(folder, architecture)
    config = architecture.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[FAMILIES[config.model_type]], use_temp_file=True)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType[("ALL_" if precision == "fp32" else "MOSTLY_") + FILE_TYPES[precision]])
    _add_shapes(writer, config)
    _add_tokenizer(writer, load_tokenizer(str(folder)), config.vocab_size, GenerationConfig.from_pretrained(folder))
    for key, tensor in _tensors(folder, config):
        dtype = precision if tensor.ndim == 2 else "fp32"
        narrow = tensor.to(DTYPES[dtype]).contiguous()
        if not narrow.isfinite().all():
            raise Diagnosis("fp16-overflow", f"{key} overflows {precision}", help="add --precision bf16")
        writer.add_tensor(key, narrow.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType[FILE_TYPES[dtype]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _require_all_tensors(folder: Path, architecture: Architecture) -> None:
    config = architecture.config
    names = gguf.get_tensor_name_map(FAMILIES[config.model_type], config.num_hidden_layers)
    name_of = partial(names.get_name, try_suffixes=(".weight", ".bias"))
    stored = {name_of(key): shape for key, shape in tensor_shapes(require_weights(folder)).items()}
    wanted = architecture.skeleton(trust_remote_code=False).named_parameters()  # a tied output layer is not among them
    if unfit := [key for key, weight in wanted if stored.get(name_of(key)) != tuple(weight.shape)]:
        saw = f"{len(unfit)} are missing or have the wrong shape: {', '.join(unfit[:4])}"
        hint = "download or export the model again"
        raise Diagnosis("bad-weights", f"the weights of {folder} do not fit its config", saw=saw, help=hint)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_shapes(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_size(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _tensors(folder: Path, config: Any) -> Iterator[tuple[str, torch.Tensor]]:
    names, size = gguf.get_tensor_name_map(FAMILIES[config.model_type], config.num_hidden_layers), _head_size(config)
    if (rope := config.rope_parameters["rope_type"]) != "default":  # llama.cpp divides each frequency by a factor
        plain = torch.exp(-math.log(config.rope_parameters["rope_theta"]) * torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", plain / ROPE_INIT_FUNCTIONS[rope](config)[0]
    for path in require_weights(folder):
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                if not (name := names.get_name(key, try_suffixes=(".weight", ".bias"))):
                    raise Diagnosis("unsupported", f"GGUF has no name for the tensor {key}")
                tensor = file.get_tensor(key)
                # llama.cpp rotates neighbouring pairs of a head's values, where transformers rotates the two halves.
                if config.model_type == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
                    tensor = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)
                yield name, tensor


def _pre_tokenizer(tokenizer: Any) -> str | None:
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    whole = spec["pre_tokenizer"] or {"type": None}
    steps = whole.get("pretokenizers", [whole])
    is_byte_level = steps[-1]["type"] == "ByteLevel" and not steps[-1]["add_prefix_space"]
    if spec["model"]["type"] != "BPE" or not is_byte_level:
        return None
    splits = (step.get("pattern", {}).get("Regex", step["type"]) for step in steps if step.get("use_regex", True))
    return PRE_TOKENIZERS.get(tuple(splits))


def _add_tokenizer(writer: Any, tokenizer: Any, size: int, generation: Any) -> None:
    by_id, added = {number: token for token, number in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder

    def kind(number: int) -> int:
        if number in added:
            return gguf.TokenType.CONTROL if added[number].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if number in by_id else gguf.TokenType.UNUSED

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    writer.add_token_list([by_id.get(number, f"[PAD{number}]") for number in range(size)])
    writer.add_token_types([int(kind(number)) for number in range(size)])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    # Chat templates refer to the first of these as eos_token, and llama.cpp stops at all three.
    stops = dict.fromkeys(n for n in [tokenizer.eos_token_id, *as_list(generation.eos_token_id)] if n is not None)
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(adders, stops, strict=False):
        add(token)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[:1] == [tokenizer.bos_token_id])
    writer.add_chat_template([{"name": name, "template": text} for name, text in named_templates(tokenizer).items()])
