"""What the export takes from the data: its chat template, its tokenizer and the tokens that end an answer."""

import copy
from typing import Any

from surefit.data.chat import ChatTemplate
from surefit.data.encoding import Encoder
from surefit.data.tally import Tally
from surefit.data.vocabulary import Vocabulary


def template(encoders: list[Encoder], tallies: list[Tally]) -> ChatTemplate | None:
    """Return the template of the conversations if there are any, and else the first source's."""
    ranked = sorted(encoders, key=lambda encoder: encoder.is_plain)
    found = next((encoder.template for encoder in ranked if encoder.template), None)
    spelled_out = any("spelled_out" in tally.counts for tally in tallies)
    return found.spelled_out if found and spelled_out else found


def tokenizer(vocabulary: Vocabulary, encoders: list[Encoder], tallies: list[Tally]) -> Any:
    """Return a tokenizer that writes prompts as training did."""
    copied = copy.copy(vocabulary.tokenizer)
    if found := template(encoders, tallies):
        copied.chat_template = (found.ending_before(vocabulary.padding) if vocabulary.padding else found).source
    return copied


def stop_tokens(vocabulary: Vocabulary, encoders: list[Encoder], tallies: list[Tally]) -> list[int]:
    found = template(encoders, tallies)
    closers = found.end_tokens if found and not vocabulary.encoder_decoder else []
    return vocabulary.tokenizer.convert_tokens_to_ids(list(dict.fromkeys([*closers, vocabulary.tokenizer.eos_token])))
