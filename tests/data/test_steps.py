from collections import Counter

import numpy as np
import pytest
from hypothesis import given, strategies

from surefit.data.examples import Example
from surefit.data.packing import MicroBatcher
from surefit.data.row_location import Place
from surefit.data.steps import random_keys

from running import prepared, write_rows


@pytest.fixture
def numbered(tmp_path):
    def write(first, count):
        rows = [{"input_ids": [number] * (2 + number % 5)} for number in range(first, first + count)]
        return write_rows(tmp_path / f"from{first}.jsonl", rows)

    return write


def numbers(steps, which=None):
    return [[int(example.input_ids[0]) for example in steps.examples(n)] for n in which or range(1, steps.total + 1)]


def test_each_epoch_holds_every_example_once_in_a_new_order(config, numbered):
    steps = numbers(prepared(config, f"data.train={numbered(0, 10)}", "train.epochs=2.5").corpus.steps)
    assert list(map(len, steps)) == [4, 4, 2, 4, 4, 2, 4, 4]
    first, second = np.concatenate(steps[:3]).tolist(), np.concatenate(steps[3:6]).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) != first != second


def test_the_order_of_a_stored_run_never_changes():
    assert np.argsort(random_keys(6, 0, 0)).tolist() == [3, 1, 4, 5, 2, 0]


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("batch", ["batch_size=3", "batch_tokens=11"])
def test_a_step_follows_from_the_seed_and_its_number(config, numbered, stream, batch):
    settings = f"data.train=[{numbered(0, 7)}, {numbered(20, 4)}]", f"data.stream={stream}", f"train.{batch}"
    whole = numbers(prepared(config, *settings, "train.steps=12").corpus.steps)
    assert numbers(prepared(config, *settings, "train.steps=99").corpus.steps, [11, 2, 7]) == [
        whole[n] for n in (10, 1, 6)
    ]
    assert numbers(prepared(config, *settings, "train.steps=12", "train.seed=1").corpus.steps) != whole
    assert sorted(np.concatenate(whole)[:11]) == [*range(7), *range(20, 24)]
    assert batch == "batch_size=3" or max(sum(2 + number % 5 for number in step) for step in whole) <= 11


@pytest.mark.parametrize("stream", ["false", "true"])
def test_without_shuffling_the_order_is_the_files(config, numbered, stream):
    steps = prepared(
        config, f"data.train={numbered(0, 12)}", "data.shuffle=false", f"data.stream={stream}"
    ).corpus.steps
    assert numbers(steps) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize("stream", ["false", "true"])
def test_weights_are_shares_of_the_examples_drawn(config, numbered, stream):
    sources = f"data.train=[{{path: {numbered(0, 30)}, weight: 1}}, {{path: {numbered(100, 10)}, weight: 3}}]"
    steps = numbers(prepared(config, sources, "train.steps=30", f"data.stream={stream}").corpus.steps)
    assert all(sum(number >= 100 for number in step) == 3 for step in steps)
    assert Counter(np.concatenate(steps).tolist()) == dict.fromkeys(range(30), 1) | dict.fromkeys(range(100, 110), 9)


def test_a_split_off_share_is_never_trained_on(config, numbered):
    corpus = prepared(config, f"data.train={numbered(0, 20)}", "data.eval_share=0.25", "train.epochs=1").corpus
    held_out = [int(example.input_ids[0]) for example in corpus.held_out_examples()]
    assert len(held_out) == 5
    assert sorted([*held_out, *np.concatenate(numbers(corpus.steps))]) == list(range(20))


@given(
    strategies.lists(strategies.integers(1, 60), min_size=1, max_size=30),
    strategies.builds(MicroBatcher, strategies.integers(1, 200), strategies.booleans(), strategies.integers(0, 5)),
)
def test_micro_batches_hold_each_example_once_within_the_budget(lengths, budget):
    examples = [Example(np.zeros(n, np.int32), np.zeros(n, np.int32), Place("", at)) for at, n in enumerate(lengths)]
    batches = budget.cut(examples)
    assert sorted(example.place.number for batch in batches for example in batch) == list(range(len(lengths)))
    for batch in batches:
        sizes = [example.tokens + budget.added_tokens for example in batch]
        assert len(batch) == 1 or (sum(sizes) if budget.packed else max(sizes) * len(sizes)) <= budget.max_tokens
