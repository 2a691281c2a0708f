"""Shows the data as the model sees it, and checks that enough of it is left, varied and separate from held-out data."""

import numpy as np

from surefit.checks.tokens import SpecialTokens, token_faults, token_warnings
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note
from surefit.core.reporter import Reporter
from surefit.data.corpus import Corpus, SourceSample
from surefit.data.preview import shown
from surefit.data.steps import Part
from surefit.data.tokenization.vocabulary import Vocabulary

EXAMPLES_SHOWN = 3
CHARACTERS_SHOWN = 300  # of each prompt or answer
MOST_LEAKED = 0.1
FEWEST_TO_COMPARE = 20


def check_data(corpus: Corpus, vocabulary: Vocabulary, reporter: Reporter) -> None:
    specials, faults = SpecialTokens.of(vocabulary.tokenizer, corpus.stop_tokens()), []
    for number, sample in enumerate(corpus.samples):
        for example in sample.examples[: max(1, EXAMPLES_SHOWN // len(corpus.samples))]:
            reporter.emit(shown(example, vocabulary.tokenizer, CHARACTERS_SHOWN))
        reporter.emit(Note(_length_summary(sample, corpus.parts[number] if corpus.parts else None)))
        for text in token_warnings(sample, specials):
            reporter.warn(text)
    for sample in corpus.samples + corpus.held_out_samples:
        faults += [*_rows_lost(sample), *token_faults(sample, specials)]
    _compare_sources(corpus, reporter)
    if corpus.parts:
        _compare_examples(corpus, reporter)
    reporter.fail(*faults)


def _length_summary(sample: SourceSample, part: Part | None) -> str:
    tally = sample.tally
    lengths = part.table.tokens if part else np.array([example.tokens for example in sample.examples])
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100], method="lower")
    taken = "nothing"
    if tally.cut:
        taken = f"{tally.cut / (lengths.sum() + tally.cut):.1%} of all tokens"
    if tally.cut and tally.supervised:
        taken += f" and {tally.cut_supervised / (tally.supervised + tally.cut_supervised):.1%} of the supervised tokens"
    name = sample.encoder.source.path + ("" if part else f", its first {len(lengths)} examples")
    return (
        f"lengths in {name}: {least:,} to {most:,} tokens, median {median:,}, 95% within {high:,}; "
        + f"{tally.supervised / lengths.sum():.0%} supervised; " * bool(tally.supervised)
        + f"data.max_length cuts off {taken}"
    )


def _rows_lost(sample: SourceSample) -> list[Diagnosis]:
    tally, limit = sample.tally, sample.encoder.max_length
    if tally.lost <= max(tally.rows / 2, tally.examples):
        return []
    too_short = tally.lost_by_reason.get("too long", 0) >= tally.lost / 2
    hint = f"raise data.max_length from {limit}; the longest row has {tally.longest} tokens"
    hint = hint if too_short else "fix the rows, or name their columns in data.fields"
    message = f"{tally.lost:,} of {tally.rows:,} rows of {sample.encoder.source.path} would be left out"
    return [Diagnosis("rows-lost", message, saw="\n".join(tally.warnings(limit)), help=hint)]


def _compare_sources(corpus: Corpus, reporter: Reporter) -> None:
    templates = {encoder.template and encoder.template.source for encoder in corpus.encoders}
    for encoder in corpus.held_out_encoders:
        if encoder.template and None not in templates and encoder.template.source not in templates:
            text = f"{encoder.source.path} is in the {encoder.shape.format} format, and its prompts are written"
            reporter.warn(f"{text} differently from the training data's, so its loss says little about the training")
    weights = [sample.encoder.source.weight or 0 for sample in corpus.samples]
    if any(weights):
        lengths = [np.mean([example.tokens for example in sample.examples]) for sample in corpus.samples]
        draws = corpus.steps.extent().tokens / np.dot(weights, lengths)  # for each unit of weight
        for weight, encoder in zip(weights, corpus.encoders, strict=True):
            if weight * draws < 0.5:
                reporter.warn(f"the weight of {encoder.source.path} is so small that this run draws nothing from it")


def _compare_examples(corpus: Corpus, reporter: Reporter) -> None:
    """Warn of duplicates and leaks. Tokens are compared after truncation, which can make examples equal."""
    trained = np.concatenate([part.table.hashes[part.positions] for part in corpus.parts])
    distinct = np.unique(trained)
    if len(trained) >= FEWEST_TO_COMPARE and len(distinct) < len(trained) / 2:
        reporter.warn(f"only {len(distinct):,} of the {len(trained):,} training examples differ from each other")
    for part in corpus.held_out:
        leaked = part.positions[np.isin(part.table.hashes[part.positions], distinct)]
        if len(leaked):
            text = f"{len(leaked):,} of {len(part):,} held-out examples are also trained on"
            is_warning = len(leaked) > MOST_LEAKED * len(part)
            reporter.emit(Note(f"{text}; the first is {part.table[leaked[0]].place}", is_warning))
