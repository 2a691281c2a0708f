"""Makes the inputs of an encoder-decoder such as T5 or BART, which reads a source and writes a target."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from surefit.data.examples import Example
from surefit.data.token_layout import ONE_SEQUENCE, SOURCE_AND_TARGET, TokenLayout
from surefit.kernels.packed_layout import Lengths
from surefit.models.fastpath.packed_attention import Packing
from surefit.models.inputs.base import Batch, InputProcessor, Inputs, batch_of, collate, on_device, positions_of
from surefit.models.submodules import base_model


class EncoderDecoderInputs(InputProcessor):
    peft_task = "SEQ_2_SEQ_LM"
    score_head = "classification_head"
    supports_prefix_sharing = False

    @property
    def layout(self) -> TokenLayout:
        return ONE_SEQUENCE if self.architecture.scores else SOURCE_AND_TARGET

    def for_classifier(self, examples: Sequence[Example]) -> Sequence[Example]:
        """Such a classifier gives the same text to both of its stacks."""
        return [Example(each.input_ids, each.input_ids, each.place, SOURCE_AND_TARGET) for each in examples]

    def stacks(self, base: Any) -> list[Any]:
        return [base.get_decoder(), base.get_encoder()]

    def batch(self, network: Any, examples: Sequence[Example], device: torch.device, packed: bool) -> Batch:
        base, sources = base_model(network), [self.soft_prompt.before(example.input_ids) for example in examples]
        targets = [torch.from_numpy(example.labels).long() for example in examples]
        positions = collate(positions_of(sources), packed, -1)
        tensors = {
            "input_ids": collate(sources, packed),
            "decoder_input_ids": collate([_shifted_right(base, target) for target in targets], packed),
        }
        inputs = on_device(tensors if packed else tensors | {"attention_mask": (positions >= 0).long()}, device)
        if packed:
            source_lengths, target_lengths = (Lengths(tuple(map(len, rows)), device) for rows in (sources, targets))
            inputs["packing"] = Packing(source_lengths, target_lengths, frozenset(base.get_encoder().modules()))
        return batch_of(self.soft_prompt.embedded(network, inputs, positions), targets, packed, device)

    def prefill_inputs(self, network: Any, prompts: Sequence[Example], device: torch.device) -> Inputs:
        base, sources = base_model(network), [self.soft_prompt.before(prompt.input_ids) for prompt in prompts]
        positions = collate(positions_of(sources), False, -1)
        settings = base.generation_config
        starts = (
            getattr(base.config, "decoder_start_token_id", None),
            settings.decoder_start_token_id,
            settings.bos_token_id,
        )
        tensors = {
            "input_ids": collate(sources, False),
            "attention_mask": (positions >= 0).long(),
            "decoder_input_ids": torch.full((len(sources), 1), next(each for each in starts if each is not None)),
        }
        return self.soft_prompt.embedded(network, on_device(tensors, device), positions)

    def decode_state(self, inputs: Inputs, outputs: Any) -> dict[str, Tensor]:
        return {"mask": inputs["attention_mask"], "encoded": outputs.encoder_last_hidden_state}

    def decode_inputs(self, network: Any, state: dict[str, Tensor], tokens: Tensor) -> Inputs:
        encoded = BaseModelOutput(state["encoded"])
        return {"decoder_input_ids": tokens[:, None], "encoder_outputs": encoded, "attention_mask": state["mask"]}


def _shifted_right(base: Any, target: Tensor) -> Tensor:
    if hasattr(base, "prepare_decoder_input_ids_from_labels"):
        return base.prepare_decoder_input_ids_from_labels(labels=target[None].clone())[0]
    return torch.cat([target.new_full((1,), base.config.decoder_start_token_id), target[:-1]])
