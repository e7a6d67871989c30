import keras
import pytest
import tensorflow as tf

from datalayer import DataLayer
from tests.pairs import examples_of, random_pairs, write_pairs


@pytest.fixture
def shard(tmp_path):
    return write_pairs(tmp_path / "train", random_pairs(200))


@pytest.mark.parametrize(
    "make_step", [lambda: tf.Variable(0, dtype=tf.int64), lambda: keras.optimizers.SGD().iterations]
)
def test_runs_of_four_steps_add_up_to_the_unbroken_run(shard, tmp_path, make_step):
    def make_layer():
        return DataLayer(shard, max_tokens=512, epochs=2)

    seen = []
    for _ in range(len(make_layer()) // 4 + 2):
        layer, step = make_layer(), make_step()
        dataset = layer.dataset().prefetch(50)
        checkpoint = tf.train.Checkpoint(data=layer.checkpoint(step))
        manager = tf.train.CheckpointManager(checkpoint, str(tmp_path / "run"), max_to_keep=1)
        manager.restore_or_initialize()
        assert layer.step == int(step.numpy()) == len(seen)
        for _, batch in zip(range(4), dataset, strict=False):
            seen.append(examples_of(batch["index"]))
            step.assign_add(1)
        manager.save()
    assert seen == [examples_of(batch["index"]) for batch in make_layer()]


def test_other_settings_are_refused_on_restoring(shard, tmp_path):
    def checkpoint(max_tokens):
        layer = DataLayer(shard, max_tokens=max_tokens)
        return tf.train.Checkpoint(data=layer.checkpoint(tf.Variable(2)))

    path = checkpoint(512).save(str(tmp_path / "run"))
    with pytest.raises(ValueError, match="max_tokens"):
        checkpoint(256).restore(path)


def test_a_step_that_cannot_follow_the_trainer_is_refused(shard):
    with pytest.raises(TypeError, match="must be a variable"):
        DataLayer(shard).checkpoint(3)
