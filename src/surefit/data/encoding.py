"""Rows of one source to examples: tokens, labels, and the stated rules for what is too long or unusable."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from surefit.config import DataConfig, Source
from surefit.data import formats
from surefit.data.conversations import Conversation
from surefit.data.examples import IGNORED, Example, Tokens
from surefit.data.files import Layout
from surefit.data.places import BadRow, Place
from surefit.data.sources import open_source
from surefit.data.tally import Tally
from surefit.data.vocabulary import Vocabulary
from surefit.diagnoses import Diagnosis
from surefit.events.pulse import pulse

ROWS_TO_RECOGNISE = 100


@dataclass
class Encoder:
    """Iterating gives the source's examples in file order, and counts in `tally` what happened to its rows."""

    source: Source
    data: DataConfig
    vocabulary: Vocabulary
    max_length: int
    held_out: bool = False
    tally: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        format = self.source.format or self.data.format
        fields = self.data.fields if self.source.fields is None else self.source.fields
        self.prefix = self.data.prefix if self.source.prefix is None else self.source.prefix
        unit = self.data.text_unit or ("file" if self.data.blocks else "line")
        layout = Layout(lambda cells: formats.match(cells, format, fields) is not None, unit)
        self.rows = open_source(self.source, layout, self.held_out, self.data.stream and not self.held_out)
        first = list(islice(self.rows, ROWS_TO_RECOGNISE))
        if not first:
            raise Diagnosis("no-examples", f"{self.source.path} holds no rows")
        columns = list(dict.fromkeys(key for row in first if isinstance(row.values, dict) for key in row.values))
        if not columns and isinstance(first[0].values, BadRow):
            raise first[0].values.at(first[0].place)
        self.shape = formats.recognise(columns, format, fields, at=self.rows.names[0])
        self._first_columns = set(columns)
        self.unused_columns = self.shape.unused(columns)
        self._tokenizer = self.vocabulary.tokenizer
        self._two_sided = self.vocabulary.encoder_decoder
        kind = self.shape.format
        column = self.shape.columns.get("source", "")
        if any(isinstance(row.values, dict) and isinstance(formats.look_up(row.values, column), list) for row in first):
            kind = "chat"
        self.template = None if kind in ("text", "tokens") else self.vocabulary.template(kind, self.prefix)
        self.is_plain = kind != "chat" and not self.data.chat_template
        if kind == "text" and self._two_sided:
            raise Diagnosis(
                "unknown-format", "an encoder-decoder needs a source and a target, not raw text", at=self.rows.names[0]
            )
        if self.prefix and self.template is None:
            raise Diagnosis("bad-config", f"data.prefix applies only to pairs, and {self.source.path} holds {kind}")

    def __iter__(self) -> Iterator[Example]:
        self.tally = Tally()
        in_blocks = self.data.blocks and self.shape.format == "text"
        examples = self._encoded()
        for example in self._blocks(examples) if in_blocks else filter(None, map(self._fitted, examples)):
            self.tally.examples += 1
            self.tally.supervised += example.supervised()
            yield example
        if not self.tally.examples:
            raise Diagnosis(
                "no-examples",
                f"no row of {self.source.path} is left to train on",
                saw="\n".join(self.tally.warnings(self.max_length)),
                help="mend the rows"
                if self.tally.longest <= self.max_length
                else f"raise data.max_length from {self.max_length}; the longest row has {self.tally.longest} tokens",
            )

    def _encoded(self) -> Iterator[Example]:
        for values, place in self.rows:
            pulse.tick()
            self.tally.rows += 1
            try:
                if isinstance(values, BadRow):
                    raise values
                if late := self.shape.unused(column for column in values if column not in self._first_columns):
                    self.shape.refuse_renamed(late)
                    self.tally.count("late_columns", f"{place}: {', '.join(late)}")
                examples = self._examples(self.shape.record(values), place)
                for example in examples:
                    self._check_embedded(example)
            except BadRow as bad:
                if self.data.bad_rows == "stop":
                    raise bad.at(place) from bad
                self.tally.count("unusable", f"{place}: {bad.message}")
            else:
                yield from examples

    def _examples(self, record: formats.Record, place: Place) -> list[Example]:
        if isinstance(record, formats.Tokenized):
            return [self._given(record, place)]
        if isinstance(record, str):
            return [self._document(record, place)]
        record = self._tidied(record)
        if self._two_sided:
            return [self._source_and_target(record, index, place) for index in record.answers]
        return [self._dialogue(record, place)]

    def _check_embedded(self, example: Example) -> None:
        highest, size = int(max(example.input_ids.max(), example.labels.max())), self.vocabulary.table_size
        if highest >= size:
            token = self._tokenizer.convert_ids_to_tokens(highest)
            message = f"the token {token!r} has id {highest}, and the model has {size} embeddings"
            raise BadRow(message, help="list it in model.added_tokens so that it gets one")

    def _tidied(self, conversation: Conversation) -> Conversation:
        messages = [dict(message) for message in conversation.messages]
        for message in messages:
            if "input" in message and self.data.chat_template not in (None, "alpaca"):
                message["content"] += "\n\n" + message.pop("input")
        if self.is_plain:
            # Special tokens come from the template alone, also when the rows already spell them.
            messages[-1]["content"] = messages[-1]["content"].removesuffix(self._tokenizer.eos_token)
            if self.vocabulary.wrapping.before:
                messages[0]["content"] = messages[0]["content"].removeprefix(self._tokenizer.bos_token or "")
        return replace(conversation, messages=messages)

    def _tokenize(self, text: str) -> tuple[Tokens, Tokens]:
        """Ids, and each token's first and last-plus-one character."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            around = text[max(0, error.start - 30) : error.end]
            raise BadRow(f"the text holds half of a character: {around!a}") from error
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return np.array(found["input_ids"], np.int32), np.array(found["offset_mapping"], np.int32).reshape(-1, 2)

    def _dialogue(self, conversation: Conversation, place: Place) -> Example:
        assert self.template
        rendered = self.template.supervise(conversation)
        ids, offsets = self._tokenize(rendered.text)
        if self.is_plain:
            # Generation tokenizes the prompt alone, so a token must not join its end to the answer's start.
            last = rendered.spans[-1][0]
            head, before = self._tokenize(rendered.text[:last])
            if not np.array_equal(head, ids[: len(head)]):
                tail, after = self._tokenize(rendered.text[last:])
                ids, offsets = np.concatenate([head, tail]), np.concatenate([before, after + last])
        supervised = np.zeros(len(ids), bool)
        # A tokenizer that trims offsets gives a lone space no width, at the character after it.
        firsts = np.minimum(offsets[:, 0], offsets[:, 1] - 1)
        for start, end in rendered.spans:
            supervised |= (offsets[:, 1] > start) & (firsts < end)
        if rendered.spelled_out:
            self.tally.count("spelled_out", str(place))
        if rendered.reasoning_left_out:
            self.tally.count("reasoning_left_out", str(place))
        return Example(ids, np.where(supervised, ids, np.int32(IGNORED)), place)

    def _source_and_target(self, conversation: Conversation, index: int, place: Place) -> Example:
        assert self.template
        if conversation.tools or any({"tool_calls", "reasoning"} & turn.keys() for turn in conversation.messages):
            raise BadRow("tools and reasoning need a causal model", conversation.field)
        answer = conversation.messages[index]["content"]
        source, _ = self._tokenize(self.template.render(conversation.messages[:index], prompt=True))
        if not len(self._tokenize(answer)[0]):
            raise BadRow("the answer has no tokens", conversation.field)
        target = self._tokenizer(text_target=answer, verbose=False)["input_ids"]
        if self._tokenizer.eos_token_id not in target[-2:]:
            target.append(self._tokenizer.eos_token_id)
        return Example(source, np.array(target, np.int32), place, encoder_decoder=True)

    def _document(self, text: str, place: Place) -> Example:
        ids, before = self._tokenize(text)[0].tolist(), self.vocabulary.wrapping.before
        ids = ids if ids[: len(before)] == before else before + ids
        ids = ids if ids[-1:] == [self._tokenizer.eos_token_id] else [*ids, self._tokenizer.eos_token_id]
        return Example(np.array(ids, np.int32), np.array(ids, np.int32), place)

    def _given(self, record: formats.Tokenized, place: Place) -> Example:
        labels = record.labels or record.input_ids
        if self._two_sided and not record.labels:
            raise BadRow("an encoder-decoder needs its target in labels", "labels")
        if not self._two_sided and len(labels) != len(record.input_ids):
            raise BadRow(f"there are {len(labels)} labels for {len(record.input_ids)} tokens", "labels")
        for name, values in (("input_ids", record.input_ids), ("labels", [n for n in labels if n != IGNORED])):
            if outside := [value for value in values if not 0 <= value < self.vocabulary.table_size]:
                raise BadRow(f"token {outside[0]} is outside the model's {self.vocabulary.table_size} embeddings", name)
        real = np.array(record.attention_mask, bool)
        ids, targets = np.array(record.input_ids, np.int32)[real], np.array(labels, np.int32)
        targets = targets[targets != IGNORED] if self._two_sided else targets[real]
        example = Example(ids, targets, place, self._two_sided)
        if not len(ids) or not example.supervised():
            raise BadRow("the row has no supervised token", "labels")
        return example

    def _fitted(self, example: Example) -> Example | None:
        length, limit = max(len(example.input_ids), len(example.labels)), self.max_length
        self.tally.longest = max(self.tally.longest, length)
        if length <= limit:
            return example
        if self.data.overlong == "stop":
            hint = "raise data.max_length, or set data.overlong to truncate or drop"
            message = f"the row has {length} tokens and data.max_length is {limit}"
            raise Diagnosis("row-too-long", message, at=str(example.place), help=hint)
        ids, closing = example.input_ids[:limit], len(self.vocabulary.wrapping.after)
        if closing and len(example.input_ids) > limit:
            ids = np.concatenate([ids[:-closing], example.input_ids[-closing:]])
        cut = replace(example, input_ids=ids, labels=example.labels[:limit])
        fate = "too_long" if self.data.overlong == "drop" else "truncated" if cut.supervised() else "no_answer"
        self.tally.count(fate, str(example.place))
        kept = cut if fate == "truncated" else None
        self.tally.cut += example.tokens - (kept.tokens if kept else 0)
        self.tally.cut_supervised += example.supervised() - (kept.supervised() if kept else 0)
        return kept

    def _blocks(self, documents: Iterator[Example]) -> Iterator[Example]:
        held, place = np.empty(0, np.int32), None
        for document in documents:
            place = place if len(held) and place else document.place
            held = np.concatenate([held, document.input_ids])
            while len(held) >= self.max_length:
                block, held = held[: self.max_length], held[self.max_length :]
                yield Example(block, block, place)
                place = document.place
        if place and len(held) > 1:
            yield Example(held, held, place)
