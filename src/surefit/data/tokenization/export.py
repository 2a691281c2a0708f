"""What the export takes from the data: its chat template, its tokenizer and the tokens that end an answer."""

import copy
from typing import Any

from surefit.data.row_counts import Tally
from surefit.data.tokenization.chat_template import ChatTemplate
from surefit.data.tokenization.encoder import Encoder
from surefit.data.tokenization.stop_tokens import own_stops, stops_of
from surefit.data.tokenization.vocabulary import Vocabulary


def template(encoders: list[Encoder], tallies: list[Tally]) -> ChatTemplate | None:
    """Return the template of the conversations if there are any, and else the first source's."""
    found = _first_template(encoders)
    return found and _as_trained(found, tallies)


def tokenizer(vocabulary: Vocabulary, encoders: list[Encoder], tallies: list[Tally]) -> Any:
    """Return a tokenizer that writes prompts as training did, and keeps the model's other named templates."""

    def source(trained: ChatTemplate) -> str:
        trained = _as_trained(trained, tallies)
        return (trained.ending_before(vocabulary.padding) if vocabulary.padding else trained).source

    copied = copy.copy(vocabulary.tokenizer)
    if found := _first_template(encoders):
        others = found.others | ({"tool_use": source(found.for_tools)} if "tool_use" in found.others else {})
        copied.chat_template = {"default": source(found)} | others if others else source(found)
    return copied


def stop_tokens(vocabulary: Vocabulary, encoders: list[Encoder], tallies: list[Tally]) -> list[int]:
    """Return the tokens that end a whole answer in the exported template."""
    found, tokens = _first_template(encoders), [vocabulary.tokenizer.eos_token]
    if found and not vocabulary.encoder_decoder and found.is_format_1:
        tokens = found.end_tokens + tokens
    elif found and not vocabulary.encoder_decoder:
        tokens = stops_of(found).tokens + stops_of(found.for_tools).tokens
    elif any(encoder.style in ("tokens", "segments") for encoder in encoders) and not vocabulary.is_format_1:
        tokens += [token for stops in own_stops(vocabulary.tokenizer) for token in stops.tokens]
    return vocabulary.tokenizer.convert_tokens_to_ids(list(dict.fromkeys(tokens)))


def _first_template(encoders: list[Encoder]) -> ChatTemplate | None:
    ranked = sorted(encoders, key=lambda encoder: encoder.is_plain)
    return next((encoder.template for encoder in ranked if encoder.template), None)


def _as_trained(found: ChatTemplate, tallies: list[Tally]) -> ChatTemplate:
    return found.spelled_out if any("spelled_out" in tally.counts for tally in tallies) else found
