"""All of a run's data, prepared: its steps, its held-out examples, and the template that it was written in."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from surefit.config import Config, Source
from surefit.config.data import SOURCES_OWN
from surefit.data import exported
from surefit.data.cache import tokenized
from surefit.data.chat import ChatTemplate
from surefit.data.encoding import ROWS_TO_RECOGNISE, Encoder
from surefit.data.examples import Example
from surefit.data.formats import ALIGNMENT
from surefit.data.rows import kind_of
from surefit.data.steps import Part, Steps, TableSteps, random_keys
from surefit.data.streaming import StreamSteps
from surefit.data.tally import Tally
from surefit.data.vocabulary import Vocabulary
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note

SAMPLE_SIZE = 400


@dataclass(frozen=True)
class Sample:
    """Examples from all through one source, or from the start of a stream."""

    encoder: Encoder
    examples: list[Example]
    tally: Tally


def _sample(encoder: Encoder, part: Part) -> Sample:
    return Sample(encoder, part.spread(SAMPLE_SIZE), part.table.tally)


class Corpus:
    def __init__(self, config: Config, vocabulary: Vocabulary, emit: Emit, role: str = "train") -> None:
        """`role` is what the rows of `data.train` are announced as."""
        data = config.data
        assert isinstance(data.max_length, int)
        self._limit = data.max_length
        self._vocabulary = vocabulary
        self._emit = emit

        def encoders(sources: list[Source], held_out: bool) -> list[Encoder]:
            return [
                Encoder(source, data.of(source), config.objective, vocabulary, self._limit, held_out)
                for source in sources
            ]

        self.encoders, self.held_out_encoders = encoders(data.train, False), encoders(data.eval or [], True)
        self._refuse_idle_settings(config)
        self.parts = [] if data.stream else [self._part(encoder, role) for encoder in self.encoders]
        self.held_out = [self._part(encoder, "eval") for encoder in self.held_out_encoders]
        if data.deduplicate:
            self._deduplicate()
        self.held_out_samples = list(map(_sample, self.held_out_encoders, self.held_out))
        if data.eval_share:
            self._split_off(data.eval_share, config.train.seed)
        self.steps: Steps
        if data.stream:
            self.samples = [
                Sample(e, list(islice(e, ROWS_TO_RECOGNISE)), copy.deepcopy(e.tally)) for e in self.encoders
            ]
            first = [example for sample in self.samples for example in sample.examples]
            self.steps = StreamSteps(self.encoders, config.train, data.shuffle, first)
            for encoder in self.encoders:
                self._announce(encoder, role, "streamed")
        else:
            self.samples = list(map(_sample, self.encoders, self.parts))
            self.steps = TableSteps(self.parts, config.train, data.shuffle)
        self.longest = (
            self._limit if data.stream else max(int(part.table.lengths.max()) for part in self.parts + self.held_out)
        )
        self.first_examples = list(islice(self.in_file_order(), 3))

    def in_file_order(self) -> Iterator[Example]:
        for examples in self.parts or self.encoders:
            yield from examples

    def held_out_examples(self) -> Iterator[Example]:
        for part in self.held_out:
            yield from part

    def report_streams(self) -> None:
        """A stream's counts are known only once it has been read."""
        if isinstance(self.steps, StreamSteps):
            for tally in self.steps.tallies():
                self._warn(tally)

    def template(self) -> ChatTemplate | None:
        return exported.template(self.encoders, self._tallies())

    def tokenizer_for_export(self) -> Any:
        return exported.tokenizer(self._vocabulary, self.encoders, self._tallies())

    def stop_tokens(self) -> list[int]:
        return exported.stop_tokens(self._vocabulary, self.encoders, self._tallies())

    def _tallies(self) -> list[Tally]:
        return self.steps.tallies() if isinstance(self.steps, StreamSteps) else [p.table.tally for p in self.parts]

    def _refuse_idle_settings(self, config: Config) -> None:
        everything = self.encoders + self.held_out_encoders
        idle = set.intersection(*(encoder.idle_keys for encoder in self.encoders))
        if not any(kind_of(Path(name)) == ".txt" for encoder in everything for name in encoder.rows.names):
            idle.add("text_unit")
        given = config.data.model_dump(exclude_defaults=True).keys()
        found = [(key, self.encoders) for key in sorted(idle & given)]
        found += [(key, [each]) for each in everything for key in each.idle_keys if getattr(each.source, key, None)]
        if found:
            key, encoders = found[0]
            formats = " and ".join(dict.fromkeys(encoder.shape.format for encoder in encoders))
            raise Diagnosis("bad-config", f"data.{key} has no effect on {formats} rows", help=f"remove data.{key}")
        for key in sorted(given & set(SOURCES_OWN)):
            if all(getattr(each.data, key) != getattr(config.data, key) for each in everything):
                message = f"data.{key} has no effect, since every source has its own"
                raise Diagnosis("bad-config", message, help=f"remove data.{key}, or set data.train.0.{key}")

    def _deduplicate(self) -> None:
        """By their tokens. The first stays, so a held-out example that is also trained on goes."""
        seen = np.empty(0, np.uint64)
        for parts, encoders in ((self.parts, self.encoders), (self.held_out, self.held_out_encoders)):
            kept = []
            for part, encoder in zip(parts, encoders, strict=True):
                hashes, firsts = np.unique(part.table.hashes, return_index=True)
                own, seen = np.sort(firsts[~np.isin(hashes, seen)]), np.union1d(seen, hashes)
                if repeats := np.setdiff1d(part.positions, own).tolist():
                    text = f"{len(repeats):,} of {len(part):,} examples repeat earlier ones, and are left out"
                    self._emit(Note(f"{text}; the first is {part.table[repeats[0]].place}"))
                kept += [(Part(part.table, own, part.weight), encoder)] * bool(len(own))
            if parts and not kept:
                raise Diagnosis("no-examples", "every held-out example is also trained on", help="change data.eval")
            parts[:], encoders[:] = [part for part, _ in kept], [encoder for _, encoder in kept]

    def _part(self, encoder: Encoder, role: str) -> Part:
        table = tokenized(encoder, self._emit)
        self._announce(
            encoder, role, f"{table.tally.rows:,} rows, {len(table):,} examples, {table.tokens.sum():,} tokens"
        )
        self._warn(table.tally)
        return Part(table, np.arange(len(table)), encoder.source.weight)

    def _announce(self, encoder: Encoder, role: str, size: str) -> None:
        names = encoder.rows.names
        name = names[0] if len(names) == 1 else f"{encoder.source.path} ({len(names)} files)"
        format, fate = encoder.shape.format, "for the rewards" if encoder.shape.format == "prompts" else "not used"
        unused = f"; columns {fate}: {', '.join(encoder.unused_columns)}" if encoder.unused_columns else ""
        self._emit(Note(f"{role}: {name}, {format} format, {size}{unused}"))
        if role == "train" and encoder.passes_over_template:
            text = "these rows are not written in the model's chat template; data.chat_template=model writes them in it"
            self._emit(Note(text, warning=encoder.style == "pairs" and format not in ALIGNMENT))
        if passed := encoder.rows.passed_over:
            text = f"{len(passed)} files in {encoder.source.path} are of no known kind and are not read"
            self._emit(Note(f"{text}, such as {passed[0]}", warning=True))
        for sheet in sorted(encoder.layout.unread_sheets):
            self._emit(Note(f"{sheet} has no known columns, and is not read", warning=True))

    def _warn(self, tally: Tally) -> None:
        for text in tally.warnings(self._limit):
            self._emit(Note(text, warning=True))

    def _split_off(self, share: float, seed: int) -> None:
        scale = 1 if share < 1 else sum(map(len, self.parts))  # from 2 on it is a count
        for index, part in enumerate(self.parts):
            size = max(1, round(share * len(part) / scale))
            if size >= len(part):
                message = f"data.eval_share {share:g} leaves nothing of {self.encoders[index].source.path} to train on"
                raise Diagnosis("no-examples", message)
            order = np.argsort(random_keys(len(part), seed, 0, 0, index), kind="stable")
            self.held_out.append(Part(part.table, np.sort(order[:size])))
            self.parts[index] = Part(part.table, np.sort(order[size:]), part.weight)
        self._emit(Note(f"eval: {sum(map(len, self.held_out)):,} examples split off from train"))
