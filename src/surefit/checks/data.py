"""Shows the data as the model sees it, and checks that enough of it is left, varied and separate from held-out data."""

import numpy as np

from surefit.checks.labels import describe_labels
from surefit.checks.tokens import SpecialTokens, token_faults, token_warnings
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note
from surefit.core.reporter import Reporter
from surefit.data.corpus import Corpus, SourceSample
from surefit.data.preview import preview_example
from surefit.data.steps import Subset
from surefit.data.tokenization.vocabulary import Vocabulary

EXAMPLES_SHOWN = 3
CHARACTERS_SHOWN = 300  # of each prompt or answer
MOST_LEAKED = 0.1
FEWEST_TO_COMPARE = 20


def check_data(corpus: Corpus, vocabulary: Vocabulary, reporter: Reporter) -> None:
    specials, faults = SpecialTokens.of(vocabulary.tokenizer, corpus.stop_tokens()), []
    for number, sample in enumerate(corpus.samples):
        for example in sample.examples[: max(1, EXAMPLES_SHOWN // len(corpus.samples))]:
            reporter.emit(preview_example(example, vocabulary.tokenizer, CHARACTERS_SHOWN))
        reporter.emit(Note(_length_summary(sample, corpus.subsets[number] if corpus.subsets else None)))
        for text in token_warnings(sample, specials):
            reporter.warn(text)
    for sample in corpus.samples + corpus.held_out_samples:
        faults += [*_rows_lost(sample), *token_faults(sample, specials)]
    describe_labels(corpus, reporter)
    _compare_sources(corpus, reporter)
    if corpus.subsets:
        _compare_examples(corpus, reporter)
    reporter.fail(*faults)


def _length_summary(sample: SourceSample, subset: Subset | None) -> str:
    stats = sample.stats
    lengths = subset.table.tokens if subset else np.array([example.tokens for example in sample.examples])
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100], method="lower")
    taken = "nothing"
    if stats.cut:
        taken = f"{stats.cut / (lengths.sum() + stats.cut):.1%} of all tokens"
    if stats.cut and stats.supervised:
        taken += f" and {stats.cut_supervised / (stats.supervised + stats.cut_supervised):.1%} of the supervised tokens"
    name = sample.dataset.source.path + ("" if subset else f", its first {len(lengths)} examples")
    return (
        f"lengths in {name}: {least:,} to {most:,} tokens, median {median:,}, 95% within {high:,}; "
        + f"{stats.supervised / lengths.sum():.0%} supervised; " * bool(stats.supervised)
        + f"data.max_length cuts off {taken}"
    )


def _rows_lost(sample: SourceSample) -> list[Diagnosis]:
    stats, limit = sample.stats, sample.dataset.max_length
    if stats.lost <= max(stats.rows / 2, stats.examples):
        return []
    too_short = stats.lost_by_reason.get("too long", 0) >= stats.lost / 2
    hint = f"raise data.max_length from {limit}; the longest row has {stats.longest} tokens"
    hint = hint if too_short else "fix the rows, or name their columns in data.fields"
    message = f"{stats.lost:,} of {stats.rows:,} rows of {sample.dataset.source.path} would be left out"
    return [Diagnosis("rows-lost", message, saw="\n".join(stats.warnings(limit)), help=hint)]


def _compare_sources(corpus: Corpus, reporter: Reporter) -> None:
    templates = {dataset.template and dataset.template.source for dataset in corpus.datasets}
    for dataset in corpus.held_out_datasets:
        if dataset.template and None not in templates and dataset.template.source not in templates:
            text = f"{dataset.source.path} is in the {dataset.schema.format} format, and its prompts are written"
            reporter.warn(f"{text} differently from the training data's, so its loss says little about the training")
    weights = [sample.dataset.source.weight or 0 for sample in corpus.samples]
    if any(weights):
        lengths = [np.mean([example.tokens for example in sample.examples]) for sample in corpus.samples]
        draws = corpus.steps.token_counts().tokens / np.dot(weights, lengths)  # for each unit of weight
        for weight, dataset in zip(weights, corpus.datasets, strict=True):
            if weight * draws < 0.5:
                reporter.warn(f"the weight of {dataset.source.path} is so small that this run draws nothing from it")


def _compare_examples(corpus: Corpus, reporter: Reporter) -> None:
    """Warn of duplicates and leaks. Tokens are compared after truncation, which can make examples equal."""
    trained = np.concatenate([subset.table.hashes[subset.positions] for subset in corpus.subsets])
    distinct = np.unique(trained)
    if len(trained) >= FEWEST_TO_COMPARE and len(distinct) < len(trained) / 2:
        reporter.warn(f"only {len(distinct):,} of the {len(trained):,} training examples differ from each other")
    for subset in corpus.held_out:
        leaked = subset.positions[np.isin(subset.table.hashes[subset.positions], distinct)]
        if len(leaked):
            text = f"{len(leaked):,} of {len(subset):,} held-out examples are also trained on"
            is_warning = len(leaked) > MOST_LEAKED * len(subset)
            reporter.emit(Note(f"{text}; the first is {subset.table[leaked[0]].place}", is_warning))
