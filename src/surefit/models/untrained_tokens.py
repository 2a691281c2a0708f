"""Finds the special tokens that a run uses and its base model never learned, from their rows in the embeddings.

Base models often ship a chat template whose tokens were reserved and never seen in pretraining. All such rows get the
same updates, and end as zero or as near copies of each other. No change to the other layers can tell them apart.
"""

from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefit.core.liveness import liveness
from surefit.data.corpus import Corpus
from surefit.data.token_layout import IGNORED
from surefit.data.tokenization.stop_tokens import stops_of
from surefit.data.tokenization.vocabulary import Vocabulary

# This is a share of the median row's distance from the mean. The ChatML rows of SmolLM2-135M lie within 0.03 of a
# reserved row in the base model, and no nearer than 0.17 to any row in the instruct model.
MIN_TRAINED_DISTANCE = 0.08
EXAMPLES_READ = 20_000  # If a source has more, every token of the template counts as used.
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class UntrainedTokens:
    read: set[int] = field(default_factory=set)  # The model reads these, and cannot tell them from others.
    written: set[int] = field(default_factory=set)  # The model must write these, and cannot.


def untrained_tokens(network: Any, vocabulary: Vocabulary, corpus: Corpus) -> UntrainedTokens:
    read, written = _special_tokens_used(vocabulary, corpus)
    inputs, outputs = network.get_input_embeddings(), network.get_output_embeddings()
    read.discard(getattr(inputs, "padding_idx", -1))  # its row is kept at zero on purpose
    if outputs is not None and outputs.weight is inputs.weight:
        found = indistinct_rows(inputs.weight, read | written)
        return UntrainedTokens(found & read, found & written)
    is_float = outputs is not None and outputs.weight.is_floating_point()
    unwritable = indistinct_rows(outputs.weight, written) if is_float else set()
    return UntrainedTokens(indistinct_rows(inputs.weight, read), unwritable)


def _special_tokens_used(vocabulary: Vocabulary, corpus: Corpus) -> tuple[set[int], set[int]]:
    tokenizer, template = vocabulary.tokenizer, corpus.template()
    read, written = np.zeros((2, vocabulary.table_size), bool)
    firsts = (islice(part, EXAMPLES_READ) for part in corpus.subsets)
    for example in chain(*firsts, *(sample.examples for sample in corpus.samples)):
        for sequence in example.sequences:
            read[sequence.input_ids] = True
            written[sequence.labels[1:][sequence.labels[1:] != IGNORED]] = True
        liveness.tick()
    added = {token: number for token, number in tokenizer.get_added_vocab().items() if number < len(read)}
    if template and (not corpus.subsets or any(len(part) > EXAMPLES_READ for part in corpus.subsets)):
        read[[added[token] for token in template.marker_tokens() & added.keys()]] = True
    if template and not written.any() and (closer := stops_of(template).after_text.strip()) in added:
        written[added[closer]] = True  # Sampled answers have no labels, but must end with this token.
    special = {number for token, number in added.items() if token.strip()}
    return {number for number in special if read[number]}, {number for number in special if written[number]}


@torch.no_grad()
def indistinct_rows(table: Tensor, rows: set[int]) -> set[int]:
    """Return those of the rows that are nearly zero, nearly the mean of all rows, or nearly a copy of another."""
    if not rows:
        return set()
    numbers = torch.tensor(sorted(rows), device=table.device)
    sampled = table[:: max(1, len(table) // ROWS_AT_ONCE)].float()  # [sampled rows, hidden]
    mean = sum(part.float().sum(0) for part in table.split(ROWS_AT_ONCE)) / len(table)
    centered = table[numbers].float() - mean  # [rows, hidden]
    nearest = torch.minimum((centered + mean).norm(dim=1), centered.norm(dim=1))
    for start in range(0, len(table), ROWS_AT_ONCE):
        distances = torch.cdist(centered, table[start : start + ROWS_AT_ONCE].float() - mean)
        is_itself = numbers[:, None] == torch.arange(start, start + distances.shape[1], device=table.device)
        nearest = torch.minimum(nearest, distances.masked_fill(is_itself, torch.inf).amin(1))
        liveness.tick()
    return set(numbers[nearest < MIN_TRAINED_DISTANCE * (sampled - mean).norm(dim=1).median()].tolist())
