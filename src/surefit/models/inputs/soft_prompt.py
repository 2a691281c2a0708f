"""Prompt tuning puts learned embeddings, the virtual tokens, before each sequence that a model reads."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from surefit.core.diagnoses import Diagnosis
from surefit.data.token_layout import Tokens
from surefit.kernels.transfer import to_device
from surefit.models.submodules import base_model


@dataclass(frozen=True)
class SoftPrompt:
    """With a length of 0, which is that of any other model, it changes nothing."""

    length: int = 0

    @classmethod
    def of(cls, network: Any) -> Self:
        config = getattr(network, "active_peft_config", None)
        if config and config.is_prompt_learning and config.peft_type != "PROMPT_TUNING":
            message = f"this is a {config.peft_type.value} adapter, and surefit runs only LoRA and prompt tuning"
            raise Diagnosis("bad-adapter", message, help="load it with peft")
        return cls(getattr(config, "num_virtual_tokens", 0))

    def before(self, tokens: Tokens, filler: int = 0) -> Tensor:
        """Return the tokens with a placeholder for each virtual token in front."""
        return torch.from_numpy(np.pad(tokens, (self.length, 0), constant_values=filler)).long()

    def embedded(self, network: Any, inputs: dict[str, Any], positions: Tensor) -> dict[str, Any]:
        """Replace `input_ids` by embeddings that hold the soft prompt. `positions` is on the host, with -1 for padding.

        peft would put one prompt before a whole packed row, and drop `position_ids`.
        """
        if not self.length:
            return inputs
        inputs = dict(inputs)
        words = base_model(network).get_input_embeddings()(inputs.pop("input_ids"))
        slots = to_device(((positions >= 0) & (positions < self.length)).flatten().nonzero()[:, 0], words.device)
        prompts = prompt_embeddings(network)(torch.arange(len(slots), device=words.device) % self.length)
        embeddings = words.flatten(0, 1).index_copy(0, slots, prompts.to(words.dtype))
        return inputs | {"inputs_embeds": embeddings.view_as(words)}


def prompt_embeddings(network: Any) -> nn.Embedding:
    return network.prompt_encoder["default"].embedding
