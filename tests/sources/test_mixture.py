import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datalayer import DataError, DataLayer, Mixture, ParallelText, TFRecords, Vocabulary
from tests.layer.support import as_lists, in_plan_order, rows_of, windows_of, write_shards
from tests.pairs import examples_of, random_pairs
from tests.sources.support import Letters, write_lines


def corpora_of(folder, *sizes):
    return [write_shards(folder, random_pairs(size, seed=size)) for size in sizes]


def served(batches):
    return np.array([n for batch in batches for n in examples_of(batch["index"])])


@pytest.mark.parametrize("window", [300, 1 << 20])
@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"weights": [7, 2, 1]}, [0.7, 0.2, 0.1]),
        ({"weights": [0.5, 0, 0.5]}, [0.5, 0, 0.5]),
        ({"temperature": 2}, [10 / 80, 30 / 80, 40 / 80]),
        ({}, [100 / 2600, 900 / 2600, 1600 / 2600]),
    ],
)
def test_shares_hold_in_each_epoch(tmp_path, options, shares, window):
    with windows_of(window):
        layer = DataLayer(Mixture(corpora_of(tmp_path, 100, 900, 1600), **options), max_tokens=256)
        index = served(layer)
    assert len(index) == pytest.approx(2600, abs=3)
    assert np.histogram(index, [0, 100, 1000, 2600])[0] / 2600 == pytest.approx(shares, abs=0.002)
    assert [draw.share for draw in layer.draws] == pytest.approx(shares)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=2, max_size=3),
    st.sampled_from([9, 1 << 20]),
    st.sampled_from([{}, {"max_shapes": 2}, {"pack": True, "max_length": 24}]),
    st.integers(1, 3),
)
def test_no_example_repeats_before_its_corpus_is_used_up(tmp_path, parts, window, options, workers):
    sizes, weights = zip(*parts, strict=True)
    with windows_of(window):
        mixture = Mixture(corpora_of(tmp_path, *sizes), weights)
        layer = DataLayer(mixture, max_tokens=96, epochs=3, num_workers=workers, **options)
        batches = in_plan_order(layer, workers)
        assert len(batches) == len(layer) * workers
        layer.load_state_dict(layer.state_dict(len(layer) // 2))
        assert as_lists(in_plan_order(layer, workers)) == as_lists(batches[layer.step * workers :])
    assert all(batch[name].size <= 96 for batch in batches for name in layer.names)
    pairs = [pair for size in sizes for pair in random_pairs(size, seed=size)]
    assert all(pairs[n] == sides for batch in batches for n, sides in rows_of(batch))
    index = served(batches)
    for start, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        own = index[(start <= index) & (index < start + size)]
        for first in range(0, len(own), size):
            assert max(collections.Counter(own[first : first + size]).values()) == 1


def test_evaluation_reads_every_example_once(tmp_path):
    layer = DataLayer(Mixture(corpora_of(tmp_path, 5, 30), [9, 1]), mode="eval")
    assert sorted(served(layer)) == list(range(35))


def test_changed_weights_are_named(tmp_path):
    corpora = corpora_of(tmp_path, 5, 30)
    with pytest.raises(DataError, match="mixture weights"):
        state = DataLayer(Mixture(corpora, [1, 1])).state_dict(1)
        DataLayer(Mixture(corpora, [1, 2])).load_state_dict(state)


def test_clashes_are_refused(tmp_path):
    (ids,) = corpora_of(tmp_path, 5)
    text = write_lines(tmp_path / "text", ["a", "b"])
    words = ParallelText(text, text, Vocabulary(text))
    for other, message in [
        (ParallelText(text, text, Letters()), "tokenizers differ"),
        (TFRecords(ids), "pad ids are 4 and 0"),
        (TFRecords(ids, target=None), "the other has none"),
    ]:
        with pytest.raises(DataError, match=message):
            Mixture([words, other])


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1]},
        {"weights": [1, -1]},
        {"weights": [0, 0]},
        {"weights": [1, float("nan")]},
        {"temperature": 0},
        {"weights": [1, 1], "temperature": 2},
    ],
)
def test_bad_shares_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Mixture(corpora_of(tmp_path, 2, 3), **options)
