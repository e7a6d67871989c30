"""Reads one epoch through each interface, from a layer and from a tf.data pipeline alike.

Each function sets up, outside the clock, and returns a function that reads the epoch.
"""

import collections
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from benchmarks.tf_data import OUTPUTS
from datalayer import DataLayer, shift_right

Feed = DataLayer | tf.data.Dataset
Epoch = Callable[[], object]

REPLICAS = 2

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * REPLICAS
)


def drain(batches: Iterable[Any]) -> None:
    collections.deque(batches, maxlen=0)


def _dataset(feed: Feed) -> tf.data.Dataset:
    return feed.dataset() if isinstance(feed, DataLayer) else feed


def _tokens(batch: Any) -> tf.Tensor:
    _, source_length, _, target_length = (
        map(batch.get, OUTPUTS) if isinstance(batch, dict) else batch
    )
    return tf.reduce_sum(source_length + target_length)


def from_python(feed: Feed) -> Epoch:
    dataset = _dataset(feed)
    return lambda: drain(dataset)


def in_a_function(feed: Feed) -> Epoch:
    dataset = _dataset(feed)

    @tf.function
    def epoch() -> tf.Tensor:
        tokens = 0
        for batch in dataset:
            tokens += _tokens(batch)
        return tokens

    return epoch


def in_a_session(feed: Callable[[], Feed]) -> Epoch:
    """A dataset belongs to a graph, so this takes a function that makes the feed."""
    with tf.Graph().as_default():
        made = feed()
        if isinstance(made, DataLayer):
            made.build_graph()
            iterator, tensors = made.iterator, tf.nest.flatten(made.input_tensors)
        else:
            iterator = tf.compat.v1.data.make_initializable_iterator(made)
            tensors = iterator.get_next()
        session = tf.compat.v1.Session()
        step = session.make_callable(_tokens(tensors))

    def epoch() -> None:
        session.run(iterator.initializer)
        try:
            while True:
                step()
        except tf.errors.OutOfRangeError:
            pass

    return epoch


def distributed(feed: Feed) -> Epoch:
    devices = [f"/CPU:{n}" for n in range(REPLICAS)]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    if isinstance(feed, DataLayer):
        dataset = feed.replace().distribute(strategy)
    else:
        dataset = strategy.distribute_datasets_from_function(lambda _: feed)
    step = tf.function(
        lambda b: strategy.run(_tokens, (b,)), input_signature=[dataset.element_spec]
    )
    return lambda: drain(map(step, dataset))


def keras_fit(feed: Feed) -> Epoch:
    """The model has one weight, so that what is left is Keras's own cost and the input's."""
    warnings.filterwarnings("ignore", "Your input ran out of data")
    inputs = [keras.Input([None], name=name) for name in ("source", "decoder_input")]
    mean = keras.layers.Dense(1, use_bias=False)(keras.ops.mean(inputs[0], 1, keepdims=True))
    model = keras.Model(inputs, inputs[1] + mean)
    model.compile(keras.optimizers.SGD(0.0), lambda y, output: output, steps_per_execution=32)
    if isinstance(feed, DataLayer):
        arguments = feed.for_fit(model)
        return lambda: model.fit(**arguments, verbose=0)

    def for_keras(*row: tf.Tensor) -> tuple[Any, ...]:
        batch = dict(zip(OUTPUTS, row, strict=True))
        x = {"source": batch["source"], "decoder_input": shift_right(batch, 1)}
        return x, batch["target"], tf.cast(batch["target"] > 0, tf.float32)

    dataset = feed.map(for_keras).prefetch(2)
    return lambda: model.fit(dataset, shuffle=False, verbose=0)
