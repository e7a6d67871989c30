"""Hands batches to tf.data: a chunk at a time, which the graph then cuts up."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from datalayer.batch.chunk import specs_of
from datalayer.layer.reading import read_batches, read_chunks

if TYPE_CHECKING:
    from datalayer.layer.layer import DataLayer

_CHUNK_TOKENS = 1 << 20


def make_dataset(layer: DataLayer, workers: range | None = None) -> tf.data.Dataset:
    """At each step, the batches of `workers` in turn: by default, that of the layer's own."""
    workers = workers or range(layer.settings.worker_id, layer.settings.worker_id + 1)
    transform: Any = layer.settings.transform
    in_graph = getattr(transform, "in_graph", False)
    if transform and not in_graph:

        def batches() -> Iterator[Any]:
            now = copy.copy(layer)
            return read_batches(now, read_chunks(now, workers))

        signature = {key: tf.TensorSpec(*spec) for key, spec in layer.specs.items()}
        return tf.data.Dataset.from_generator(batches, output_signature=signature)
    fields = layer._run.decoder.fields
    specs = specs_of(fields, layer._run.plan.geometry)

    def chunks() -> Iterator[Any]:
        for c in read_chunks(copy.copy(layer), workers, _CHUNK_TOKENS):
            yield c.values, c.index, c.starts, c.sizes, c.shapes, c.seeds

    def split(values: Any, index: Any, *tables: Any) -> Any:
        def cut(starts: Any, sizes: Any, shape: Any, seed: Any) -> Any:
            batch = {}
            for n, (key, columns) in enumerate(fields):
                flat = tf.slice(
                    index if key == "index" else values, starts[n : n + 1], sizes[n : n + 1]
                )
                array = flat if columns is None else tf.reshape(flat, [shape[0], shape[columns]])
                batch[key] = tf.ensure_shape(array, specs[key][0])
            return (batch, seed) if in_graph else batch

        return tf.data.Dataset.from_tensor_slices(tables).map(cut)

    S = tf.TensorSpec
    signature = (
        S([None], tf.int32),
        S([None], tf.int64),
        *[S([None, None], tf.int64)] * 3,
        S([None], tf.int64),
    )
    dataset = tf.data.Dataset.from_generator(chunks, output_signature=signature).flat_map(split)
    return transform.apply(dataset, layer) if in_graph else dataset
