"""A Python iterator as a tf.data.Dataset.

`Dataset.from_generator` would do, but it changes the settings of malloc for the whole process,
which slows everything else down, and it reports errors when the interpreter exits early.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from datalayer.batch.chunk import aligned_empty

plain = tf.autograph.experimental.do_not_convert


def stream(
    start: Callable[[], Iterator[Sequence[np.ndarray]]], specs: Sequence[tf.TensorSpec]
) -> tf.data.Dataset:
    """Tuples of arrays. Each of the dataset's iterators calls `start`, and drops what it gave."""
    running: dict[int, Iterator[Sequence[np.ndarray]]] = {}
    numbers = itertools.count()
    dtypes = [tf.bool, *(spec.dtype for spec in specs)]
    end = False, *(np.empty([0] * spec.shape.rank, spec.dtype.as_numpy_dtype) for spec in specs)

    def begin() -> np.ndarray:
        # TensorFlow keeps an aligned array alive for as long as it uses the tensor made from it.
        ticket = aligned_empty(1, np.int64)
        ticket[0] = number = next(numbers)
        running[number] = start()
        weakref.finalize(ticket.base, running.pop, number)
        return ticket

    def advance(ticket: np.ndarray) -> tuple[Any, ...]:
        arrays = next(running[ticket[0]], None)
        return end if arrays is None else (True, *arrays)

    @plain
    def follow(_: tf.Tensor) -> tf.data.Dataset:
        ticket = tf.numpy_function(begin, [], tf.int64)
        tickets = tf.data.Dataset.from_tensors(ticket).repeat()
        items = tickets.map(plain(lambda t: tuple(tf.numpy_function(advance, [t], dtypes))))
        return items.take_while(plain(lambda more, *arrays: tf.reshape(more, [])))

    @plain
    def shaped(_: tf.Tensor, *arrays: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(map(tf.ensure_shape, arrays, [spec.shape for spec in specs]))

    return tf.data.Dataset.range(1).flat_map(follow).map(shaped)


@plain
def stream_of_dicts(
    start: Callable[[], Iterator[Mapping[str, Any]]], specs: Mapping[str, Any]
) -> tf.data.Dataset:
    """Dicts of arrays, nested as `specs` is, each drawn only when it is asked for."""
    arrays = stream(lambda: map(tf.nest.flatten, start()), tf.nest.flatten(specs))
    return untuned(arrays.map(lambda *values: tf.nest.pack_sequence_as(specs, values)))


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off the tuner, which reads ahead unasked, and whose bookkeeping is slow."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
