"""A `transformers` model as training sees it, whatever its last layer gives: examples go in, end to end or padded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from surefit.config.schema import RANDOM_SETTING
from surefit.data.examples import Example
from surefit.models.adapters import soft_prompt
from surefit.models.architecture import Architecture
from surefit.models.fastpath.fused_layers import unfuse_layers
from surefit.models.fastpath.packing import PACKED, bound_position_bias
from surefit.models.hardware import Hardware
from surefit.models.inputs.base import Batch, Collator
from surefit.models.parts import set_training


class Model(nn.Module):
    """Starts on the plain path. `proofs.prove_fast_path` turns on what holds for this model."""

    def __init__(self, network: Any, architecture: Architecture, hardware: Hardware, virtual_tokens: int = 0) -> None:
        super().__init__()
        self.network = network
        self.architecture = architecture
        self.hardware = hardware
        self.virtual_tokens = virtual_tokens
        self.packed = False
        self.shares = False  # beginnings, where it scores answers
        self.sliced = False
        self.recomputes = False
        self._plain_attention = {part: part.config._attn_implementation for part in self._text_models()}
        self._bias_is_bounded = bound_position_bias(network)
        self._collate = Collator(hardware.device, virtual_tokens)
        if architecture.encoder_decoder:
            encoder = frozenset(self.base.get_encoder().modules())
            self._collate = Collator(hardware.device, virtual_tokens, self._decoder_inputs, encoder)
        self.eval()

    @property
    def base(self) -> Any:
        """The `transformers` model, with any LoRA layers in it."""
        return self.network.get_base_model() if hasattr(self.network, "get_base_model") else self.network

    @property
    def head(self) -> Any:
        """The layer that takes the last hidden states."""
        raise NotImplementedError

    @property
    def why_not_packed(self) -> str | None:
        """What is known without trying."""
        if not self._bias_is_bounded:
            return "its position bias would span the whole row"
        return "its attention is chunked" if getattr(self.architecture.text, "attention_chunk_size", None) else None

    def outputs(self, examples: Sequence[Example]) -> Tensor:
        """The numbers by which two paths, or two copies of the model, are compared."""
        raise NotImplementedError

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.network.named_parameters() if parameter.requires_grad}

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_training(self.network, mode)
        return self

    def remove_dropout(self) -> None:
        """Layers keep their rate in a module, an attribute or the config. Recomputation needs training mode."""
        for layer in self.network.modules():
            if isinstance(layer, nn.modules.dropout._DropoutNd):
                layer.p = 0.0
            for owner in (layer, vars(layer).get("config", layer)):
                for name, value in list(vars(owner).items()):
                    if isinstance(value, float) and RANDOM_SETTING.search(name):
                        setattr(owner, name, 0.0)

    def pack(self, packed: bool) -> None:
        for part, plain in self._plain_attention.items():
            part.set_attn_implementation({"": PACKED if packed else plain})
        self.packed = packed

    def make_plain(self) -> None:
        self.pack(False)
        self.sliced = self.shares = False
        unfuse_layers(self.network)

    def recompute(self) -> None:
        # transformers 5.17 has only the second name, and later releases warn of it.
        enable = getattr(self.base, "activation_checkpointing_enable", None) or self.base.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        self.recomputes = True

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        packed = self.packed
        self.pack(False)
        try:
            yield
        finally:
            self.pack(packed)

    def prompted(self, inputs: dict[str, Any], virtual: Tensor | None) -> dict[str, Any]:
        """With the soft prompt at those places of the flattened input."""
        if virtual is None:
            return inputs
        # peft would put one prompt before the whole row, and drop position_ids.
        inputs = dict(inputs)
        words = self.base.get_input_embeddings()(inputs.pop("input_ids"))
        prompts = soft_prompt(self.network)(torch.arange(len(virtual), device=words.device) % self.virtual_tokens)
        embeddings = words.flatten(0, 1).index_copy(0, virtual, prompts.to(words.dtype))
        return inputs | {"inputs_embeds": embeddings.view_as(words)}

    def _batch_to_score(self, examples: Sequence[Example]) -> Batch:
        return self._collate.shared(examples) if self.packed and self.shares else self._collate(examples, self.packed)

    def _decoder_inputs(self, labels: Tensor) -> Tensor:
        if hasattr(self.base, "prepare_decoder_input_ids_from_labels"):
            return self.base.prepare_decoder_input_ids_from_labels(labels=labels)
        return torch.cat([labels.new_full((1, 1), self.base.config.decoder_start_token_id), labels[:, :-1]], dim=1)

    def _text_models(self) -> list[Any]:
        stacks = [self.base.get_decoder()] + ([self.base.get_encoder()] if self.architecture.encoder_decoder else [])
        return [stack for stack in dict.fromkeys(stacks) if hasattr(stack, "set_attn_implementation")]
