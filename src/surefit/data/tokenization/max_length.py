"""What becomes of an example that is longer than `data.max_length`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from surefit.config import DataConfig
from surefit.core.diagnoses import Diagnosis
from surefit.data.examples import Example, Pair, Prompt
from surefit.data.row_counts import Tally
from surefit.data.token_layout import IGNORED, Tokens
from surefit.data.tokenization.vocabulary import Vocabulary


@dataclass(frozen=True)
class LengthLimit:
    limit: int
    data: DataConfig
    vocabulary: Vocabulary
    is_text: bool  # raw text, which has no answer to keep whole
    is_scored: bool  # by a reward model, which writes nothing and so need not learn to stop

    def fitted(self, examples: list[Example], tally: Tally) -> tuple[list[Example], str | None]:
        """Return what is kept of one row's examples, and the row's fate if that is not all."""
        longest = max(example.length for example in examples)
        tally.longest = max(tally.longest, longest)
        if longest <= self.limit:
            return examples, None
        rule = self.data.overlong
        if rule == "stop":
            hint = "raise data.max_length, or set data.overlong to auto, truncate or drop"
            message = f"the row has {longest} tokens and data.max_length is {self.limit}"
            raise Diagnosis("row-too-long", message, at=str(examples[0].place), help=hint)
        if self.is_text and rule in ("auto", "split") and np.array_equal(examples[0].input_ids, examples[0].labels):
            return list(self._pieces(examples[0])), "split"
        kept = [cut for example in examples if (cut := self._shortened(example))]
        tally.cut += sum(each.tokens for each in examples) - sum(each.tokens for each in kept)
        tally.cut_supervised += sum(each.supervised() for each in examples) - sum(each.supervised() for each in kept)
        if not kept:
            return [], {"drop": "too_long", "auto": "answer_too_long"}.get(rule, "no_answer")
        keeps_answers = sum(each.supervised() for each in kept) == sum(each.supervised() for each in examples)
        return kept, "truncated" if rule == "truncate" or keeps_answers or self.is_scored else "answers_left_out"

    def blocks(self, documents: Iterator[Example]) -> Iterator[Example]:
        held, place = np.empty(0, np.int32), None
        for document in documents:
            place = place if len(held) and place else document.place
            held = np.concatenate([held, document.input_ids])
            while len(held) >= self.limit:
                block, held = held[: self.limit], held[self.limit :]
                yield Example(block, block, place)
                place = document.place
        if place and len(held) > 1:
            yield Example(held, held, place)

    def _pieces(self, document: Example) -> Iterator[Example]:
        """A last piece of one token, the end of the text, has nothing to be predicted from."""
        for start in range(0, max(1, document.length - 1), self.limit):
            piece = document.input_ids[start : start + self.limit]
            yield Example(piece, piece, document.place)

    def _shortened(self, example: Example) -> Example | None:
        if example.length <= self.limit:
            return example
        if self.data.overlong == "drop":
            return None
        if self.data.overlong == "auto" and not self.is_scored and not isinstance(example, Prompt):
            return self._with_whole_answers(example)
        cut = self._truncated(example)
        return cut if isinstance(cut, Prompt) or all(sequence.supervised() for sequence in cut.sequences) else None

    def _with_whole_answers(self, example: Example) -> Example | None:
        """An answer that has lost its end would teach the model to go on. One that is judged is needed whole."""
        if example.encoder_decoder:
            fits = all(len(sequence.labels) <= self.limit for sequence in example.sequences)
            return self._truncated(example) if fits else None
        supervised = example.labels[: self.limit + 1] != IGNORED
        ends = np.flatnonzero(supervised[1:-1] & ~supervised[2:]) + 2
        if example.extras() or not len(ends):
            return None
        return replace(example, input_ids=example.input_ids[: ends[-1]], labels=example.labels[: ends[-1]])

    def _truncated(self, example: Example) -> Example:
        """Cut on the right, less the tokens that close an encoder's text. A prompt keeps its end, which asks."""
        if isinstance(example, Pair):
            return Pair.of(*map(self._truncated, example.sequences))
        ids, limit, wrapping = example.input_ids, self.limit, self.vocabulary.wrapping
        labels, first = example.labels[:limit], limit - len(wrapping.after)
        if isinstance(example, Prompt) and not example.encoder_decoder:
            first = len(wrapping.before)
        if example.encoder_decoder and not self.data.is_format_1:
            labels = self._target(example.labels)
        if len(ids) > limit:
            ids = np.concatenate([ids[:first], ids[len(ids) - (limit - first) :]])
            if not example.encoder_decoder:
                labels = np.where(np.arange(limit) < first, labels, np.int32(IGNORED))
        return replace(example, input_ids=ids, labels=labels)

    def _target(self, labels: Tokens) -> Tokens:
        """A target keeps the tokens that close it, since mBART's decoder starts from the last of them."""
        if len(labels) <= self.limit:
            return labels
        closing = 1 + int(labels[-2] == self.vocabulary.tokenizer.eos_token_id)
        return np.concatenate([labels[: self.limit - closing], labels[-closing:]])
