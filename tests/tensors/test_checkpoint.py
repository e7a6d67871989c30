import json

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


def write_inside_a_function(make_checkpoint, path):
    step = tf.Variable(0)
    checkpoint = make_checkpoint(step)

    @tf.function
    def train_step():
        step.assign_add(1)
        checkpoint.write(path)

    for _ in range(3):
        train_step()


def write_in_the_background(make_checkpoint, path):
    step = tf.Variable(0)
    checkpoint = make_checkpoint(step)
    for _ in range(3):
        step.assign_add(1)
        checkpoint.write(path, tf.train.CheckpointOptions(enable_async=True))
    step.assign_add(1)
    checkpoint.sync()


def write_in_a_session(make_checkpoint, path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        step = tf.Variable(0)
        checkpoint = make_checkpoint(step)
        for count in range(1, 4):
            session.run(step.assign(count))
            checkpoint.write(path)


@pytest.mark.parametrize(
    "write", [write_inside_a_function, write_in_the_background, write_in_a_session]
)
def test_the_state_is_that_of_the_step_saved_beside_it(shard, tmp_path, write):
    def checkpoint_of(layer, step):
        return tf.train.Checkpoint(data=layer.checkpoint(step))

    path = str(tmp_path / "run")
    saved, eager, in_graph = (DataLayer(shard, max_tokens=512) for _ in range(3))
    write(lambda step: checkpoint_of(saved, step), path)
    step = tf.Variable(0)
    checkpoint_of(eager, step).read(path).expect_partial()
    with tf.Graph().as_default(), tf.compat.v1.Session():
        checkpoint_of(in_graph, tf.Variable(0)).read(path).expect_partial().run_restore_ops()
    assert step == eager.step == in_graph.step == 3
    assert eager.state_dict(3) == saved.state_dict(3)


def test_what_a_checkpoint_holds_is_pinned(shard, tmp_path):
    layer = DataLayer(shard, max_tokens=512)
    path = tf.train.Checkpoint(data=layer.checkpoint(tf.Variable(2))).write(str(tmp_path / "run"))
    assert tf.train.load_variable(path, "data/step/.ATTRIBUTES/VARIABLE_VALUE") == 2
    state = tf.train.load_variable(path, "data/state/.ATTRIBUTES/json")
    assert json.loads(state) == layer.state_dict(2)
