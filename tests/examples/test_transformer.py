import numpy as np
import pytest
import tensorflow as tf

from datalayer import DataLayer, with_segments
from examples.trainer import Trainer
from examples.transformer import Transformer
from tests.pairs import VOCAB_SIZE, mirrored, random_pairs, write_pairs

PAIRS = [*random_pairs(40), ([], [5, 6, 1]), ([7, 1], [])]


@pytest.fixture
def layer(tmp_path):
    return DataLayer(write_pairs(tmp_path / "train", PAIRS), max_tokens=512, max_length=64)


@pytest.fixture(scope="module")
def model():
    return Transformer(VOCAB_SIZE, start_id=2, width=16, depth=2)


def loss_of_each_example(model, layer):
    losses = {}
    for batch in layer:
        token_losses = model.token_losses(tf.nest.map_structure(tf.constant, batch)).numpy()
        segments = with_segments(batch)["target_segment_ids"]
        for (row, column), index in np.ndenumerate(batch["index"].reshape(len(segments), -1)):
            if index >= 0:
                losses[index] = token_losses[row][segments[row] == column + 1].sum()
    return [losses[index] for index in range(len(PAIRS))]


def test_each_example_has_the_same_loss_packed_and_unpacked(model, layer):
    packed = layer.replace(pack=True)
    assert max(batch["target_segment_ids"].max() for batch in packed) > 3
    plain = loss_of_each_example(model, layer)
    assert min(plain[:-1]) > 1
    np.testing.assert_allclose(loss_of_each_example(model, packed), plain, rtol=1e-5)


def test_k_shapes_are_at_most_k_compilations(tmp_path):
    def compilations(layer):
        # Each trace is of one exact shape, which XLA compiles once.
        @tf.function(jit_compile=True)
        def step(batch):
            return tf.reduce_sum(batch["source"]) + tf.reduce_sum(batch["target"])

        total = sum(int(step(batch)) for batch in layer.dataset())
        assert total == 2 * sum(sum(ids) for pair in pairs for ids in pair)
        return step.experimental_get_tracing_count()

    pairs = random_pairs(300, longest=30)
    layer = DataLayer(write_pairs(tmp_path / "wide", pairs), max_tokens=512, epochs=2)
    assert compilations(layer.replace(max_shapes=3)) <= 3 < compilations(layer)
    assert compilations(layer.replace(pack=True, max_length=32)) == 1


def test_replicas_without_examples_change_neither_the_loss_nor_the_update(tmp_path, logical_cpus):
    shard = write_pairs(tmp_path / "three", PAIRS[:3])
    results, start = [], None
    for strategy in (tf.distribute.get_strategy(), mirrored(logical_cpus)):
        with strategy.scope():
            trainer = Trainer(Transformer(VOCAB_SIZE, 2, width=8, depth=1))
        start = start or trainer.model.get_weights()
        trainer.model.set_weights(start)
        ((_, loss, _),) = trainer.train(DataLayer(shard, batch_size=8, pad_to_multiple=32))
        results.append([loss.numpy(), *trainer.model.get_weights()])
    for alone, shared in zip(*results, strict=True):
        assert np.isfinite(shared).all()
        np.testing.assert_allclose(shared, alone, atol=1e-4)
