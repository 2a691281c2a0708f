"""Defines `Corpus`, which holds all of a run's prepared data: its steps, held-out examples and chat template."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

import numpy as np

from surefit.config import Config, Source
from surefit.config.data import SOURCES_OWN
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.data import splits
from surefit.data.cache import load_or_tokenize
from surefit.data.examples import Example
from surefit.data.row_counts import Tally
from surefit.data.steps import Part, Steps, TableSteps
from surefit.data.stream import StreamSteps
from surefit.data.tokenization.chat_template import ChatTemplate
from surefit.data.tokenization.encoder import ROWS_TO_RECOGNISE, Encoder
from surefit.data.tokenization.stop_tokens import own_stops, stops_of
from surefit.data.tokenization.vocabulary import Vocabulary

SAMPLE_SIZE = 400
OF_FILES = ("text_unit", "separator", "header_row")
HARMLESS_OUTCOMES = ("split", "by_answer")  # these outcomes lose nothing, so they are notes and not warnings


@dataclass(frozen=True)
class SourceSample:
    """The checks look at these examples, which come from all through one source or from the start of a stream."""

    encoder: Encoder
    examples: list[Example]
    tally: Tally


def _sample(encoder: Encoder, part: Part | None = None) -> SourceSample:
    if part is None:
        return SourceSample(encoder, list(islice(encoder, ROWS_TO_RECOGNISE)), copy.deepcopy(encoder.tally))
    return SourceSample(encoder, part.sample(SAMPLE_SIZE), part.table.tally)


class Corpus:
    def __init__(self, config: Config, vocabulary: Vocabulary, emit: Emit, role: str = "train") -> None:
        """`role` is the word that messages use for the rows of `data.train`."""
        data = config.data
        assert isinstance(data.max_length, int)
        self._limit = data.max_length
        self.vocabulary = vocabulary
        self._emit = emit
        self.accounts: list[dict[str, Any]] = []  # what became of each training source's rows

        def open_all(sources: list[Source], held_out: bool) -> list[Encoder]:
            return [Encoder(s, data.of(s), config.objective, vocabulary, self._limit, held_out) for s in sources]

        self.encoders, self.held_out_encoders = open_all(data.train, False), open_all(data.eval or [], True)
        self._refuse_unused_keys(config)
        self.parts = [] if data.stream else [self._tokenize(encoder, role) for encoder in self.encoders]
        self.held_out = [self._tokenize(encoder, "eval") for encoder in self.held_out_encoders]
        if data.deduplicate:
            self._deduplicate()
        self.held_out_samples = list(map(_sample, self.held_out_encoders, self.held_out))
        if data.eval_share:
            self._split_off(data.eval_share, config.train.seed, data.is_format_1)
        for index, part in enumerate(self.parts if role == "train" and not data.is_format_1 else []):
            self._summarize_rows(self.encoders[index], part, self.held_out[index] if data.eval_share else None)
        self.steps: Steps
        if data.stream:
            self.samples = list(map(_sample, self.encoders))
            first = [example for sample in self.samples for example in sample.examples]
            self.steps = StreamSteps(self.encoders, config.train, data.shuffle, first)
            for encoder in self.encoders:
                self._announce(encoder, role, "streamed")
        else:
            self.samples = list(map(_sample, self.encoders, self.parts))
            self.steps = TableSteps(self.parts, config.train, data.shuffle)
        lengths = (int(part.table.lengths.max()) for part in self.parts + self.held_out)
        self.longest = self._limit if data.stream else max(lengths)
        self.first_examples = list(islice(self.in_file_order(), 3))

    def in_file_order(self) -> Iterator[Example]:
        for examples in self.parts or self.encoders:
            yield from examples

    def held_out_examples(self) -> Iterator[Example]:
        for part in self.held_out:
            yield from part

    def report_streams(self) -> None:
        """Report what happened to the rows of each stream, which is known only after they have been read."""
        if isinstance(self.steps, StreamSteps):
            for tally in self.steps.tallies():
                self._warn(tally)

    def template(self) -> ChatTemplate | None:
        """Return the template that the export gets."""
        found = self._main_template()
        return found and self._as_trained(found)

    def tokenizer_for_export(self) -> Any:
        """Return a tokenizer that writes prompts as training did, and keeps the model's other named templates."""
        tokenizer, padding = copy.copy(self.vocabulary.tokenizer), self.vocabulary.padding

        def source(template: ChatTemplate) -> str:
            trained = self._as_trained(template)
            return (trained.ending_before(padding) if padding else trained).source

        if found := self._main_template():
            others = found.others | ({"tool_use": source(found.for_tools)} if "tool_use" in found.others else {})
            tokenizer.chat_template = {"default": source(found)} | others if others else source(found)
        return tokenizer

    def stop_tokens(self) -> list[int]:
        """Return the tokens that end a whole answer in the exported template."""
        tokenizer, is_format_1 = self.vocabulary.tokenizer, self.vocabulary.is_format_1
        found, tokens = self._main_template(), [tokenizer.eos_token]
        if found and self.vocabulary.layout.answer_continues_prompt:  # otherwise the template writes no answer
            if found.is_format_1:
                tokens = found.end_tokens + tokens
            else:
                tokens = stops_of(found).tokens + stops_of(found.for_tools).tokens
        elif any(encoder.style in ("tokens", "segments") for encoder in self.encoders) and not is_format_1:
            tokens += [token for stops in own_stops(tokenizer) for token in stops.tokens]
        return tokenizer.convert_tokens_to_ids(list(dict.fromkeys(tokens)))

    def _main_template(self) -> ChatTemplate | None:
        """Return the template of the conversations if there are any, and otherwise that of the first source."""
        ranked = sorted(self.encoders, key=lambda encoder: encoder.is_plain)
        return next((encoder.template for encoder in ranked if encoder.template), None)

    def _as_trained(self, template: ChatTemplate) -> ChatTemplate:
        return template.spelled_out if any("spelled_out" in tally.counts for tally in self._tallies()) else template

    def _tallies(self) -> list[Tally]:
        return self.steps.tallies() if isinstance(self.steps, StreamSteps) else [p.table.tally for p in self.parts]

    def _refuse_unused_keys(self, config: Config) -> None:
        everything = self.encoders + self.held_out_encoders
        unused = set.intersection(*(encoder.unused_keys for encoder in self.encoders))
        unused -= {key for key in OF_FILES for encoder in self.held_out_encoders if key not in encoder.unused_keys}
        given = config.data.model_dump(exclude_defaults=True).keys()  # a default never needs to have an effect
        found = [(key, self.encoders) for key in sorted(unused & given)]
        per_source = ((key, each) for each in everything for key in sorted(each.unused_keys))
        found += [
            (key, [each]) for key, each in per_source if getattr(each.source, key, None) not in (None, {}, "auto")
        ]
        if found and not config.data.is_format_1:
            key, encoders = found[0]
            formats = " and ".join(dict.fromkeys(encoder.shape.format for encoder in encoders))
            where = f"{formats} rows" + " in blocks" * (key == "overlong" and config.data.blocks)
            where = {"date": "a chat template that prints no date"}.get(key, where)
            where = f"the kind of file that {encoders[0].source.path} is" if key in OF_FILES else where
            raise Diagnosis("bad-config", f"data.{key} has no effect on {where}", help=f"remove data.{key}")
        for key in sorted(given & set(SOURCES_OWN)):
            if all(getattr(config.data.of(each.source), key) != getattr(config.data, key) for each in everything):
                message = f"data.{key} has no effect, since every source has its own"
                raise Diagnosis("bad-config", message, help=f"remove data.{key}, or set data.train.0.{key}")

    def _deduplicate(self) -> None:
        """This also removes held-out examples that are trained on, and sources that only repeat others."""
        kept = splits.deduplicate(self.parts + self.held_out, self._emit)
        trained, held_out = kept[: len(self.parts)], kept[len(self.parts) :]
        if held_out and not any(held_out):
            raise Diagnosis("no-examples", "every held-out example is also trained on", help="change data.eval")
        for part, encoder in zip(trained, self.encoders, strict=True):
            if not part:
                self._summarize_rows(encoder, part, None)
        self.encoders = list(compress(self.encoders, trained))
        self.held_out_encoders = list(compress(self.held_out_encoders, held_out))
        self.parts, self.held_out = list(filter(None, trained)), list(filter(None, held_out))

    def _split_off(self, share: float, seed: int, is_format_1: bool) -> None:
        scale = 1 if share < 1 else sum(map(len, self.parts))  # a value above 1 is a number of examples
        split = splits.hold_out_in_format_1 if is_format_1 else splits.hold_out
        for index, (part, encoder) in enumerate(zip(self.parts, self.encoders, strict=True)):
            size = max(1, round(share * len(part) / scale))
            self.parts[index], held_out = split(part, size, seed, index, encoder.template is None)
            if not self.parts[index]:
                message = f"data.eval_share {share:g} leaves nothing of {encoder.source.path} to train on"
                raise Diagnosis("no-examples", message)
            self.held_out.append(held_out)
        self._emit(Note(f"eval: {sum(map(len, self.held_out)):,} examples split off from train"))

    def _summarize_rows(self, encoder: Encoder, trained: Part, held_out: Part | None) -> None:
        if encoder.data.blocks and encoder.style == "text":
            return  # a block holds parts of several rows
        counts, rows = splits.count_rows(trained, held_out), trained.table.tally.rows
        assert sum(counts.values()) == rows, f"the {rows} rows of {encoder.source.path} are counted as {counts}"
        self.accounts.append({"source": encoder.source.path, "rows": rows} | counts)
        if len(counts) > 1:
            outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items())
            self._emit(Note(f"of the {rows:,} rows of {encoder.source.path}: {outcomes}"))

    def _tokenize(self, encoder: Encoder, role: str) -> Part:
        table = load_or_tokenize(encoder, self._emit)
        size = f"{table.tally.rows:,} rows, {len(table):,} examples, {table.tokens.sum():,} tokens"
        self._announce(encoder, role, size)
        self._warn(table.tally)
        return Part(table, np.arange(len(table)), encoder.source.weight)

    def _announce(self, encoder: Encoder, role: str, size: str) -> None:
        names = encoder.rows.names
        name = names[0] if len(names) == 1 else f"{encoder.source.path} ({len(names)} files)"
        format, use = encoder.shape.format, "for the rewards" if encoder.shape.format == "prompts" else "not used"
        unused = f"; columns {use}: {', '.join(encoder.unused_columns)}" if encoder.unused_columns else ""
        self._emit(Note(f"{role}: {name}, {format} format, {size}{unused}"))
        if role == "train" and encoder.default_template == "none":
            self._emit(
                Note("these rows get no chat template: they have no question, or are already written in the template")
            )
        if passed := encoder.rows.skipped_files:
            text = f"{len(passed)} files in {encoder.source.path} are not data, and are not read"
            self._emit(Note(f"{text}, such as {passed[0]}"))
        for sheet in sorted(encoder.read_options.unread_sheets):
            self._emit(Note(f"{sheet} has no known columns, and is not read", warning=True))

    def _warn(self, tally: Tally) -> None:
        for outcome, text in zip(tally.counts, tally.warnings(self._limit), strict=True):
            self._emit(Note(text, warning=outcome not in HARMLESS_OUTCOMES))
