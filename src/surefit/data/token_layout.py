"""Says where an example's prompt and answer lie in its `input_ids` and `labels`, which depends on the kind of model.

This is the data's half of an input processor (`models/inputs`), and needs no torch.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from surefit.data.row_location import BadRow

IGNORED = -100  # the label of a token that carries no loss

Tokens = NDArray[np.int32]
IdsAndLabels = tuple[Tokens, Tokens]


class TokenLayout(ABC):
    sides: ClassVar[int]  # how many of `input_ids` and `labels`, in that order, the model runs on
    first_predicted: ClassVar[int]  # the index of the first label that the model can predict
    answer_continues_prompt: ClassVar[bool]  # whether both are one text, and share the model's positions
    labels_copy_inputs: ClassVar[bool]  # whether the labels are a masked copy, so that any input can be supervised

    @abstractmethod
    def prompt(self, ids: Tokens, labels: Tokens) -> Tokens:
        """Return the unsupervised tokens that come before the end of the last answer."""

    @abstractmethod
    def answer(self, ids: Tokens, labels: Tokens) -> Tokens:
        """Return everything from the first supervised token on."""

    @abstractmethod
    def with_answer(self, ids: Tokens, labels: Tokens, answer: Tokens) -> IdsAndLabels:
        """Keep the prompt, and put this answer in the place of the old one."""

    @abstractmethod
    def split_last_answer(self, ids: Tokens, labels: Tokens) -> IdsAndLabels | None:
        """Return the prompt of the last answer, and that answer; or None if no prompt comes before it."""

    @abstractmethod
    def supervising(self, ids: Tokens, target: Tokens) -> IdsAndLabels:
        """Supervise all that the model writes: the whole text, or the `target` if it writes a text of its own."""

    @abstractmethod
    def with_output(self, ids: Tokens, output: Tokens) -> IdsAndLabels:
        """Replace all that the model writes, in an example that is supervised throughout."""

    @abstractmethod
    def tail(self, ids: Tokens, labels: Tokens, tokens: int) -> IdsAndLabels:
        """Return a piece of about this many tokens, to fill up a micro-batch in the rehearsal."""

    @abstractmethod
    def as_one_text(self, ids: Tokens, labels: Tokens) -> IdsAndLabels:
        """Return the prompt and the answer end to end, for showing."""

    @abstractmethod
    def unpadded(self, ids: Tokens, labels: Tokens | None, attention_mask: NDArray[np.bool_]) -> IdsAndLabels:
        """Check the labels of a row that is already tokenized, and remove its padding."""

    @abstractmethod
    def truncated(self, ids: Tokens, labels: Tokens, limit: int, head: int, eos: int | None) -> IdsAndLabels:
        """Cut to `limit` tokens. The input keeps its first `head` tokens, and takes the rest from its end.

        A separate target keeps the tokens that close it, unless `eos` is None.
        """


def _without_middle(tokens: Tokens, limit: int, head: int) -> Tokens:
    return np.concatenate([tokens[:head], tokens[len(tokens) - (limit - head) :]]) if len(tokens) > limit else tokens


class OneSequence(TokenLayout):
    """A causal model reads one sequence. The labels repeat it, unshifted, with IGNORED on the prompt."""

    sides = 1
    first_predicted = 1
    answer_continues_prompt = labels_copy_inputs = True

    def prompt(self, ids: Tokens, labels: Tokens) -> Tokens:
        end = np.flatnonzero(labels != IGNORED)[-1]
        return ids[:end][labels[:end] == IGNORED]

    def answer(self, ids: Tokens, labels: Tokens) -> Tokens:
        return ids[np.cumsum(labels != IGNORED) > 0]

    def with_answer(self, ids: Tokens, labels: Tokens, answer: Tokens) -> IdsAndLabels:
        prompt = ids[: len(ids) - len(self.answer(ids, labels))]
        return np.concatenate([prompt, answer]), np.concatenate([np.full_like(prompt, IGNORED), answer])

    def split_last_answer(self, ids: Tokens, labels: Tokens) -> IdsAndLabels | None:
        end = np.flatnonzero(labels != IGNORED)[-1] + 1
        prompt = np.flatnonzero(labels[:end] == IGNORED)
        return (ids[: prompt[-1] + 1], ids[prompt[-1] + 1 : end]) if len(prompt) else None

    def supervising(self, ids: Tokens, target: Tokens) -> IdsAndLabels:
        return ids, ids

    def with_output(self, ids: Tokens, output: Tokens) -> IdsAndLabels:
        return output, output

    def tail(self, ids: Tokens, labels: Tokens, tokens: int) -> IdsAndLabels:
        return ids[-tokens:], ids[-tokens:]

    def as_one_text(self, ids: Tokens, labels: Tokens) -> IdsAndLabels:
        return ids, labels

    def unpadded(self, ids: Tokens, labels: Tokens | None, attention_mask: NDArray[np.bool_]) -> IdsAndLabels:
        if labels is not None and len(labels) != len(ids):
            raise BadRow(f"there are {len(labels)} labels for {len(ids)} tokens", "labels")
        return ids[attention_mask], (ids if labels is None else labels)[attention_mask]

    def truncated(self, ids: Tokens, labels: Tokens, limit: int, head: int, eos: int | None) -> IdsAndLabels:
        if len(ids) <= limit:
            return ids, labels
        return _without_middle(ids, limit, head), np.where(np.arange(limit) < head, labels[:limit], np.int32(IGNORED))


class SourceAndTarget(TokenLayout):
    """An encoder-decoder reads the source in `input_ids`, and writes the target in `labels`."""

    sides = 2
    first_predicted = 0
    answer_continues_prompt = labels_copy_inputs = False

    def prompt(self, ids: Tokens, labels: Tokens) -> Tokens:
        return ids

    def answer(self, ids: Tokens, labels: Tokens) -> Tokens:
        return labels

    def with_answer(self, ids: Tokens, labels: Tokens, answer: Tokens) -> IdsAndLabels:
        return ids, answer

    def split_last_answer(self, ids: Tokens, labels: Tokens) -> IdsAndLabels | None:
        return ids, labels

    def supervising(self, ids: Tokens, target: Tokens) -> IdsAndLabels:
        return ids, target

    def with_output(self, ids: Tokens, output: Tokens) -> IdsAndLabels:
        return ids, output

    def tail(self, ids: Tokens, labels: Tokens, tokens: int) -> IdsAndLabels:
        source = max(1, tokens * len(ids) // (len(ids) + len(labels)))
        return ids[-source:], labels[: max(1, tokens - source)]

    def as_one_text(self, ids: Tokens, labels: Tokens) -> IdsAndLabels:
        return np.concatenate([ids, labels]), np.concatenate([np.full_like(ids, IGNORED), labels])

    def unpadded(self, ids: Tokens, labels: Tokens | None, attention_mask: NDArray[np.bool_]) -> IdsAndLabels:
        if labels is None:
            raise BadRow("an encoder-decoder needs its target in labels", "labels")
        return ids[attention_mask], labels[labels != IGNORED]

    def truncated(self, ids: Tokens, labels: Tokens, limit: int, head: int, eos: int | None) -> IdsAndLabels:
        # mBART closes a target with the end-of-text token and a language, and its decoder starts from that language.
        closing = 1 + int(labels[-2] == eos) if eos is not None and len(labels) > limit else 0
        return _without_middle(ids, limit, head), _without_middle(labels, limit, limit - closing)


ONE_SEQUENCE, SOURCE_AND_TARGET = OneSequence(), SourceAndTarget()
