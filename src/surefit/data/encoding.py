"""Rows of one source to examples: tokens, labels, and the stated rules for what is too long or unusable."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from surefit.config import DataConfig, ObjectiveSection, Source
from surefit.data import formats
from surefit.data.examples import IGNORED, Example, Pair, Prompt, Scored
from surefit.data.places import BadRow
from surefit.data.records import record_of
from surefit.data.rows import Layout, Row, columns_of
from surefit.data.sources import open_source
from surefit.data.tally import ROWS_NAMED, Tally
from surefit.data.tokenizing import Tokenizing
from surefit.data.transforms import Transform
from surefit.data.vocabulary import Vocabulary
from surefit.diagnoses import Diagnosis
from surefit.events.pulse import pulse

ROWS_TO_RECOGNISE = 100
ROWS_SEARCHED_FOR_FAULTS = 1000


@dataclass
class Encoder:
    """Iterating gives the source's examples in file order, and counts in `tally` what happened to its rows."""

    source: Source
    data: DataConfig  # as it holds for this source
    objective: ObjectiveSection
    vocabulary: Vocabulary
    max_length: int
    held_out: bool = False
    tally: Tally = field(default_factory=Tally)

    def __post_init__(self) -> None:
        allowed = self.objective.formats if self.data.format == "auto" else [self.data.format]
        fields = self.data.fields
        unit = self.data.text_unit or ("file" if self.data.blocks else "line")
        self.layout = Layout(lambda cells: formats.match(cells, allowed, fields) is not None, unit, self.source.subset)
        self.rows = open_source(self.source, self.layout, self.held_out, self.data.stream and not self.held_out)
        self.transform = Transform(self.data.transform, self.vocabulary.tokenizer) if self.data.transform else None
        first = list(islice(self._read(), ROWS_TO_RECOGNISE))
        if not first:
            raise Diagnosis("no-examples", f"{self.source.path} holds no rows")
        sound = [row.values for row in first if isinstance(row.values, dict)]
        columns = columns_of(sound)
        if not columns and isinstance(first[0].values, BadRow):
            raise first[0].values.at(first[0].place)
        self.shape = formats.recognise(columns, allowed, fields, at=self.rows.names[0])
        self.shape = self.shape.read_by(self.data)
        self._first_columns = set(columns)
        self.unused_columns = self.shape.unused(columns)
        self.style = kind = self._style(sound)
        self.template = None if kind in formats.UNTEMPLATED else self.vocabulary.template(kind, self.data)
        self.is_plain = bool(self.data.prompt) or (kind != "chat" and not self.data.named_template)
        if kind in ("text", "segments") and self.vocabulary.encoder_decoder:
            raise Diagnosis(
                "unknown-format", "an encoder-decoder needs a source and a target, not raw text", at=self.rows.names[0]
            )
        if self.data.prefix and self.template is None:
            raise Diagnosis("bad-config", f"data.prefix applies only to pairs, and {self.source.path} holds {kind}")

    @property
    def idle_keys(self) -> set[str]:
        """Those of `data` that could have no effect on these rows."""
        is_text, is_labelled = (
            self.style == "text",
            not self.objective.trains_scorer and "text" in self.objective.formats,
        )
        is_labelled &= not self.vocabulary.encoder_decoder
        acts = {
            "blocks": is_text,
            "overlong": is_text or self.data.overlong != "split",
            "turns": self.style == "chat" or (self.data.turns and "system" in self.shape.unread),
            "supervise": is_labelled and (self.template or self.style == "segments"),
            "supervise_ends": is_labelled and self.template,
            **dict.fromkeys(("prompt", "chat_template", "template_options", "system"), self.template),
        }
        return {key for key, does in acts.items() if not does}

    @property
    def passes_over_template(self) -> bool:
        """The model has a chat template, and the config does not say how else to write these rows."""
        is_chosen = self.data.prompt or self.data.prefix or self.data.format != "auto"
        return bool(self.template and self.is_plain and self.vocabulary.tokenizer.chat_template and not is_chosen)

    def _read(self) -> Iterable[Row]:
        return self.transform(self.rows) if self.transform else self.rows

    def _style(self, rows: list[dict[str, Any]]) -> str:
        """How its rows are written: as `chat`, `alpaca` or `pairs`; or as their format, with no template."""
        format, columns = self.shape.format, self.shape.columns
        turns = ["source", "chosen", "target"] if format in formats.ALIGNMENT else ["source"]
        values = (formats.look_up(row, columns[key]) for row in rows for key in turns if key in columns)
        if any(isinstance(value, list) for value in values):
            return "chat"
        return "alpaca" if self.shape.is_alpaca else "pairs" if format in formats.ALIGNMENT else format

    def __iter__(self) -> Iterator[Example]:
        self.tally = Tally()
        in_blocks = self.data.blocks and self.shape.format == "text"
        examples = self._encoded()
        if not in_blocks and self.data.overlong == "split" and self.style == "text":
            examples = self._pieces(examples)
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
        rows = iter(self._read())
        for row in rows:
            self.tally.rows += 1
            try:
                examples = self._examples_in(row)
            except BadRow as bad:
                if self.data.bad_rows == "stop":
                    raise bad.at(row.place, also=list(islice(self._faults_in(rows), ROWS_NAMED - 1))) from bad
                self.tally.count("unusable", f"{row.place}: {bad.message}")
            else:
                yield from examples

    def _examples_in(self, row: Row) -> list[Example]:
        pulse.tick()
        values, place = row
        if isinstance(values, BadRow):
            raise values
        if late := self.shape.unused(column for column in values if column not in self._first_columns):
            self.shape.refuse_renamed(late)
            if self.shape.format != "prompts":  # whose columns all go to the rewards
                self.tally.count("late_columns", f"{place}: {', '.join(late)}")
        tokenizing = Tokenizing(self.vocabulary, self.template, self.is_plain, self.data, self.tally, place)
        examples = tokenizing.examples(record_of(values, self.shape))
        for example in examples:
            self._check_usable(example)
        return examples

    def _faults_in(self, rows: Iterator[Row]) -> Iterator[str]:
        """Of the next rows, so that the user can mend them in one go."""
        try:
            for row in islice(rows, ROWS_SEARCHED_FOR_FAULTS):
                try:
                    self._examples_in(row)
                except BadRow as bad:
                    yield f"{row.place}: {bad.message}"
        except Diagnosis as last:
            yield f"{last.at or self.source.path}: {last.message}"

    def _check_usable(self, example: Example) -> None:
        highest = max(int(np.concatenate([each.input_ids, each.labels]).max()) for each in example.sequences)
        if highest >= (size := self.vocabulary.table_size):
            token = self.vocabulary.tokenizer.convert_ids_to_tokens(highest)
            message = f"the token {token!r} has id {highest}, and the model has {size} embeddings"
            raise BadRow(message, help="list it in model.added_tokens so that it gets one")
        if isinstance(example, Scored) and self.objective.needs_verdicts and example.score not in (0, 1):
            column = self.shape.columns["score"]
            raise BadRow(f"{self.objective.name} needs true or false, and {column} is {example.score:g}", column)

    def _fitted(self, example: Example) -> Example | None:
        kept = self._within_limit(example)
        if isinstance(kept, Pair) and kept.plain.key == kept.rejected.key:
            self.tally.count("alike", str(example.place))
        return kept

    def _within_limit(self, example: Example) -> Example | None:
        length, limit = example.length, self.max_length
        self.tally.longest = max(self.tally.longest, length)
        if length <= limit:
            return example
        if self.data.overlong == "stop":
            hint = "raise data.max_length, or set data.overlong to truncate or drop"
            message = f"the row has {length} tokens and data.max_length is {limit}"
            raise Diagnosis("row-too-long", message, at=str(example.place), help=hint)
        cut = self._cut(example)
        has_answers = isinstance(cut, Prompt) or all(sequence.supervised() for sequence in cut.sequences)
        fate = "too_long" if self.data.overlong == "drop" else "truncated" if has_answers else "no_answer"
        self.tally.count(fate, str(example.place))
        kept = cut if fate == "truncated" else None
        self.tally.cut += example.tokens - (kept.tokens if kept else 0)
        self.tally.cut_supervised += example.supervised() - (kept.supervised() if kept else 0)
        return kept

    def _cut(self, example: Example) -> Example:
        """On the right, less the tokens that close an encoder's text. A prompt keeps its end, which asks."""
        if isinstance(example, Pair):
            return Pair.of(*map(self._cut, example.sequences))
        ids, limit, wrapping = example.input_ids, self.max_length, self.vocabulary.wrapping
        labels, first = example.labels[:limit], limit - len(wrapping.after)
        if isinstance(example, Prompt) and not example.encoder_decoder:
            first = len(wrapping.before)
        if len(ids) > limit:
            ids = np.concatenate([ids[:first], ids[len(ids) - (limit - first) :]])
            labels = (
                labels if example.encoder_decoder else np.where(np.arange(limit) < first, labels, np.int32(IGNORED))
            )
        return replace(example, input_ids=ids, labels=labels)

    def _pieces(self, documents: Iterator[Example]) -> Iterator[Example]:
        """A last piece of one token, the end of the text, has nothing to be predicted from."""
        for document in documents:
            if document.length > self.max_length:
                self.tally.count("split", str(document.place))
            for start in range(0, max(1, document.length - 1), self.max_length):
                piece = document.input_ids[start : start + self.max_length]
                yield Example(piece, piece, document.place)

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
