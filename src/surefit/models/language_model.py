"""A model that predicts tokens: their summed loss, the log-probability of each, or the logits of the next."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from surefit.data.examples import Example
from surefit.kernels.distribution import Distribution, linear_logits
from surefit.kernels.logprobs import Targets, linear_log_probs, plain_log_probs, recomputed_log_probs
from surefit.kernels.loss import LogitTransform, linear_loss, plain_losses, recomputed_loss
from surefit.kernels.transfer import to_device
from surefit.models.inputs import Batch
from surefit.models.model import Model
from surefit.models.neftune import NEFTune

Layer = Callable[[Tensor], Tensor]
# Gets what enters the output layer, and that layer's own forward pass.
InPlaceOfHead = Callable[[Tensor, Layer], tuple[Tensor, ...]]
# Gets the model's inputs, and what picks each sequence's last token from [rows, tokens, any].
NextLogits = Callable[[dict[str, Any], Layer], tuple[Any, Tensor]]
Entropy = Literal["none", "value", "gradient"]


class Losses(NamedTuple):
    total: Tensor  # summed over supervised tokens
    each: Tensor  # [supervised tokens], with no gradient
    balance: Tensor | None = None  # a router's balancing loss, where the model's config asks for one


class Scores(NamedTuple):
    """Each is [supervised tokens]."""

    log_probs: Tensor
    entropy: Tensor
    values: Tensor | None = None  # of a value head


class LanguageModel(Model):
    value_head: nn.Linear

    @property
    def head(self) -> Any:
        return self.base.get_output_embeddings()

    def outputs(self, examples: Sequence[Example]) -> Tensor:
        return self(examples).each

    def add_value_head(self) -> None:
        """Beside the network, so that it is no part of an export."""
        self.value_head = nn.Linear(self.head.weight.shape[1], 1, device=self.hardware.device)
        for weight in self.value_head.parameters():
            nn.init.zeros_(weight)

    def forward(self, examples: Sequence[Example], smoothing: float = 0.0, noise: NEFTune | None = None) -> Losses:
        batch, head = self.batch(examples, may_share=False), self.head

        def loss(hidden: Tensor, own: Layer) -> tuple[Tensor, Tensor]:
            supervised = hidden.flatten(0, 1).index_select(0, batch.positions)
            if type(head) is nn.Linear:
                return linear_loss(supervised, batch.targets, head.weight, head.bias, self._finish(), smoothing)
            return recomputed_loss(supervised, batch.targets, own, self._vocabulary, self._finish(), smoothing)

        with self.hardware.autocast():
            inputs = self._inputs(batch)
            if noise:
                if "input_ids" in inputs:
                    inputs["inputs_embeds"] = self.base.get_input_embeddings()(inputs.pop("input_ids"))
                inputs["inputs_embeds"] = noise.added(
                    inputs["inputs_embeds"], examples, self.inputs.added_tokens, self.packed
                )
            if self.slices_logits:
                outputs, (total, each) = self._run_with(loss, inputs)
            else:
                outputs = self.base(**inputs)
                each = plain_losses(outputs.logits.flatten(0, 1)[batch.positions], batch.targets, smoothing)
                total = each.sum()
        balance = getattr(outputs, "aux_loss", None)
        weighted = None if balance is None else balance * self.architecture.text.router_aux_loss_coef
        return Losses(total, each.detach(), weighted)

    def score(
        self, examples: Sequence[Example], distribution: Distribution | None = None, entropy: Entropy = "none"
    ) -> Scores:
        batch, head, finish = self.batch(examples), self.head, self._finish()
        places = torch.cat([torch.arange(count) for count in self.inputs.supervised(examples)])
        targets = Targets(batch.targets, to_device(places, self.hardware.device), distribution or Distribution())

        def scores(hidden: Tensor, own: Layer) -> tuple[Tensor, ...]:
            hidden = hidden.flatten(0, 1).index_select(0, batch.positions)
            if type(head) is nn.Linear and entropy != "gradient":
                found = linear_log_probs(hidden, targets, head.weight, head.bias, finish, entropy == "value")
            else:
                found = recomputed_log_probs(hidden, targets, own, self._vocabulary, finish)
            return *found, *self._values(hidden)

        with self.hardware.autocast():
            if self.slices_logits:
                return Scores(*self._run_with(scores, self._inputs(batch))[1])
            entering: list[Tensor] = []
            with head.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0])):
                logits = self.base(**self._inputs(batch)).logits.flatten(0, 1)[batch.positions]
            return Scores(*plain_log_probs(logits, targets), *self._values(entering[0].flatten(0, 1)[batch.positions]))

    @contextmanager
    def decoding(self) -> Iterator[NextLogits]:
        """Yields a function from the model's inputs to its outputs, and the fp32 logits of each row's next token."""
        head, finish, dtype = self.head, self._finish(), self.hardware.dtype
        table = cache(lambda: head.weight.to(dtype))

        def run(inputs: dict[str, Any], last: Layer) -> tuple[Any, Tensor]:
            def last_logits(hidden: Tensor, own: Layer) -> tuple[Tensor]:
                hidden = last(hidden)
                if type(head) is not nn.Linear:
                    return (finish(own(hidden)),)
                space = hidden.new_empty(len(hidden), len(table()), dtype=dtype)
                return (linear_logits(hidden.to(dtype), table(), head.bias, finish, space),)

            if self.slices_logits:
                outputs, (logits,) = self._run_with(last_logits, inputs)
                return outputs, logits
            outputs = self.base(**inputs)
            return outputs, last(outputs.logits).float()

        with self.hardware.autocast():
            yield run

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        return batch.inputs | {"use_cache": False}

    def _values(self, hidden: Tensor) -> tuple[Tensor, ...]:
        if not hasattr(self, "value_head"):
            return ()
        with torch.autocast(hidden.device.type, enabled=False):
            weight, bias = self.value_head.weight.float(), self.value_head.bias.float()
            return (functional.linear(hidden.float(), weight, bias)[:, 0],)

    def _run_with(self, function: InPlaceOfHead, inputs: dict[str, Any]) -> tuple[Any, tuple[Tensor, ...]]:
        """The model runs its own forward pass, but its output layer runs `function` and hands back no logits.

        The result is that layer's output, as engines that gather a weight only around its layer's call need.
        """
        head = self.head
        own, replaced = head.forward, vars(head).get("forward")
        found: list[tuple[Tensor, ...]] = []

        def take(_: nn.Module, __: Any, results: tuple[Tensor, ...]) -> Tensor:
            found.append(results)
            return results[0].new_zeros(1, 1, self._vocabulary)

        head.forward = lambda hidden: function(hidden, own)
        try:
            with head.register_forward_hook(take):
                outputs = self.base(**inputs)
        finally:
            del head.forward
            if replaced:
                head.forward = replaced
        (results,) = found
        return outputs, results

    @cached_property
    def _vocabulary(self) -> int:
        return self.base.config.get_text_config(decoder=True).vocab_size

    def _finish(self) -> LogitTransform:
        text = self.architecture.text
        scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
        return LogitTransform(
            scale, getattr(text, "final_logit_softcapping", None), getattr(self.base, "final_logits_bias", None)
        )
