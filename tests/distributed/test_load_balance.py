import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from surefit.data.examples import Example
from surefit.data.packing import MicroBatcher
from surefit.data.row_location import Place
from surefit.distributed.load_balance import balance


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.integers(1, 9), st.booleans(), st.booleans())
def test_every_example_counts_once_and_no_rank_is_left_out(lengths, ranks, in_lockstep, packed):
    examples = [Example(np.ones(size), np.ones(size), Place("rows", n)) for n, size in enumerate(lengths)]
    hands = balance(examples, MicroBatcher(64, packed).cut, ranks, in_lockstep)
    counted = [[example for batch in hand if batch.counts for example in batch.items] for hand in hands]
    assert sorted(example.place.number for share in counted for example in share) == list(range(len(lengths)))
    assert all(hands)
    assert not in_lockstep or len(set(map(len, hands))) == 1
    loads = [sum(example.tokens for example in share) for share in counted]
    assert max(loads) - min(loads) <= max(lengths)
    for hand in hands:
        assert all(len(items) == 1 or sum(example.tokens for example in items) <= 64 for items, _ in hand)
        assert all(batch.counts for batch in hand) or all(len(batch.items) == 1 for batch in hand)
