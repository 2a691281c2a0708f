"""A `transformers` model as training sees it: examples in, summed token loss out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from surefit.data.examples import Example
from surefit.kernels.loss import Finish, linear_loss, plain_losses, recomputed_loss
from surefit.models.adapters import soft_prompt
from surefit.models.architecture import Architecture
from surefit.models.batches import Batch, Collator
from surefit.models.hardware import Hardware
from surefit.models.loading import set_training
from surefit.models.packing import PACKED
from surefit.models.tuning import untune


class Losses(NamedTuple):
    total: Tensor  # summed over supervised tokens
    each: Tensor  # [supervised tokens]; minus the log-probabilities, when there is no smoothing
    balance: Tensor | None = None  # a router's balancing loss, where the model's config asks for one


class LanguageModel(nn.Module):
    """Starts on the plain path. `proofs.prove_fast_path` turns on what holds for this model."""

    def __init__(self, network: Any, architecture: Architecture, hardware: Hardware, virtual_tokens: int = 0) -> None:
        super().__init__()
        self.network = network
        self.architecture = architecture
        self.hardware = hardware
        self.virtual_tokens = virtual_tokens
        self.packed = False
        self.sliced = False
        self.recomputes = False
        self._plain_attention = {part: part.config._attn_implementation for part in self._text_models()}
        self._collate = Collator(hardware.device, virtual_tokens)
        if architecture.encoder_decoder:
            encoder = frozenset(self.base.get_encoder().modules())
            self._collate = Collator(hardware.device, virtual_tokens, self._decoder_inputs, encoder)
        self.eval()

    @property
    def base(self) -> Any:
        """The `transformers` model, with any LoRA layers in it."""
        return self.network.get_base_model() if hasattr(self.network, "get_base_model") else self.network

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.network.named_parameters() if parameter.requires_grad}

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_training(self.network, mode)
        return self

    def pack(self, packed: bool) -> None:
        for part, plain in self._plain_attention.items():
            part.set_attn_implementation({"": PACKED if packed else plain})
        self.packed = packed

    def make_plain(self) -> None:
        self.pack(False)
        self.sliced = False
        untune(self.network)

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

    def forward(self, examples: Sequence[Example], smoothing: float = 0.0, token_gradients: bool = False) -> Losses:
        """`each` has a gradient only with `token_gradients`, which costs one more pass through the output layer."""
        batch = self._collate(examples, self.packed)
        with self.hardware.autocast():
            if self.sliced:
                with self._loss_in_output_layer(batch, smoothing, token_gradients) as found:
                    outputs = self._run(batch)
                ((total, each),) = found
            else:
                outputs = self._run(batch)
                each = plain_losses(outputs.logits.flatten(0, 1)[batch.positions], batch.targets, smoothing)
                total = each.sum()
        balance = getattr(outputs, "aux_loss", None)
        weighted = None if balance is None else balance * self.architecture.text.router_aux_loss_coef
        return Losses(total, each if token_gradients else each.detach(), weighted)

    def _run(self, batch: Batch) -> Any:
        inputs = dict(batch.inputs)
        if batch.virtual is not None:
            # peft would put one prompt before the whole row, and drop position_ids.
            words = self.base.get_input_embeddings()(inputs.pop("input_ids"))
            prompts = soft_prompt(self.network)(
                torch.arange(len(batch.virtual), device=words.device) % self.virtual_tokens
            )
            inputs["inputs_embeds"] = (
                words.flatten(0, 1).index_copy(0, batch.virtual, prompts.to(words.dtype)).view_as(words)
            )
        return self.base(**inputs, use_cache=False)

    @contextmanager
    def _loss_in_output_layer(
        self, batch: Batch, smoothing: float, token_gradients: bool
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """The model runs its own forward pass, but its output layer computes the loss and hands back no logits.

        The loss is that layer's output, as engines that gather a weight only around its layer's call need.
        """
        head = self.base.get_output_embeddings()
        own, replaced = head.forward, vars(head).get("forward")
        vocabulary, finish = self.base.config.get_text_config(decoder=True).vocab_size, self._finish()
        found: list[tuple[Tensor, Tensor]] = []

        def loss(hidden: Tensor) -> tuple[Tensor, Tensor]:
            supervised = hidden.flatten(0, 1).index_select(0, batch.positions)
            if type(head) is nn.Linear and not token_gradients:
                return linear_loss(supervised, batch.targets, head.weight, head.bias, finish, smoothing)
            return recomputed_loss(supervised, batch.targets, own, vocabulary, finish, smoothing)

        def take(_: nn.Module, __: Any, losses: tuple[Tensor, Tensor]) -> Tensor:
            found.append(losses)
            return losses[0].new_zeros(1, 1, vocabulary)

        head.forward = loss
        hook = head.register_forward_hook(take)
        try:
            yield found
        finally:
            hook.remove()
            del head.forward
            if replaced:
                head.forward = replaced

    def _finish(self) -> Finish:
        text = self.architecture.text
        scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
        return Finish(
            scale, getattr(text, "final_logit_softcapping", None), getattr(self.base, "final_logits_bias", None)
        )

    def _decoder_inputs(self, labels: Tensor) -> Tensor:
        if hasattr(self.base, "prepare_decoder_input_ids_from_labels"):
            return self.base.prepare_decoder_input_ids_from_labels(labels=labels)
        return torch.cat([labels.new_full((1, 1), self.base.config.decoder_start_token_id), labels[:, :-1]], dim=1)

    def _text_models(self) -> list[Any]:
        stacks = [self.base.get_decoder()] + ([self.base.get_encoder()] if self.architecture.encoder_decoder else [])
        return [stack for stack in dict.fromkeys(stacks) if hasattr(stack, "set_attn_implementation")]
