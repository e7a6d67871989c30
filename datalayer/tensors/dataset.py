"""Hands batches to tf.data in bundles of flat buffers, which the graph then cuts up.

A call into Python costs more than making a batch, so one call carries hundreds of batches.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from datalayer.batch.chunk import Specs, specs_of
from datalayer.batch.padding import Batch
from datalayer.layer.reading import read_batches, read_chunks
from datalayer.tensors.streams import plain, stream, untuned

if TYPE_CHECKING:
    from datalayer.layer.layer import DataLayer

# Flat buffers, then a table with a row for each batch: the start of each array in its buffer,
# the size of each, and the shape of each.
Bundle = Sequence[np.ndarray]

_CHUNK_TOKENS = 1 << 20
_TRANSFORMED_IN_A_BUNDLE = 64
_SEED = "seed"


def make_dataset(layer: DataLayer, workers: range | None = None) -> tf.data.Dataset:
    """At each step, the batches of `workers` in turn: by default, that of the layer's own.

    Each iterator starts from the position that the layer has by then. The number of workers stays
    what it is now, even if the layer is later given to a strategy.
    """
    workers = workers or range(layer.settings.worker_id, layer.settings.worker_id + 1)
    transform: Any = layer.settings.transform
    if transform is None:
        dataset = _decoded(layer, workers, seeds=False)
    elif getattr(transform, "in_graph", False):
        seeded = _decoded(layer, workers, seeds=True).map(lambda batch: (batch, batch.pop(_SEED)))
        dataset = transform.apply(seeded, layer)
    else:
        dataset = _transformed(layer, workers)
    return _Batches(untuned(dataset))


@plain
def _decoded(layer: DataLayer, workers: range, seeds: bool) -> tf.data.Dataset:
    """Chunks are bundles as they stand."""
    fields = layer._run.decoder.fields
    specs = specs_of(fields, layer._run.plan.geometry)
    dimensions = [c for field in fields for c in (0, field.columns) if c is not None]
    buffers = [0] * (len(fields) - 1) + [1]
    if seeds:
        specs[_SEED], buffers = ((), np.dtype(np.int64)), [*buffers, 2]
    num_workers = layer.settings.num_workers

    def bundles() -> Iterator[Bundle]:
        for chunk in read_chunks(layer.replace(num_workers=num_workers), workers, _CHUNK_TOKENS):
            arrays: list[np.ndarray] = [chunk.values, chunk.index]
            starts, sizes = [chunk.starts], [chunk.sizes]
            if seeds:
                arrays.append(chunk.seeds)
                starts.append(np.arange(len(chunk.seeds)))
                sizes.append(np.ones_like(chunk.seeds))
            yield *arrays, np.column_stack([*starts, *sizes, chunk.shapes[:, dimensions]])

    return _cut_up(bundles, specs, buffers)


@plain
def _transformed(layer: DataLayer, workers: range) -> tf.data.Dataset:
    """Batches from a NumPy transform are bundled again, with a buffer for each key."""
    specs, num_workers = layer.specs, layer.settings.num_workers

    def bundles() -> Iterator[Bundle]:
        now = layer.replace(num_workers=num_workers)
        batches = read_batches(now, read_chunks(now, workers))
        for count in itertools.count(1):
            some: list[Batch] = []
            try:
                for batch in itertools.islice(batches, min(count, _TRANSFORMED_IN_A_BUNDLE)):
                    some.append(_checked(batch, specs))
            except Exception:
                yield from _bundle(some, specs)  # An error comes after the batches before it.
                raise
            if not some:
                return
            yield from _bundle(some, specs)

    return _cut_up(bundles, specs, range(len(specs)))


def _checked(batch: Batch, specs: Specs) -> Batch:
    first = {key: (len(shape), dtype.type) for key, (shape, dtype) in specs.items()}
    this = {key: (array.ndim, array.dtype.type) for key, array in batch.items()}
    if this != first:
        raise ValueError(
            "For a dataset, a transform must always give the same keys, ranks and dtypes, but it "
            f"gave {first} at first and {this} now."
        )
    return batch


def _bundle(batches: Sequence[Batch], specs: Specs) -> Iterator[Bundle]:
    if batches:
        sizes = np.array([[batch[key].size for key in specs] for batch in batches])
        shapes = np.array([[n for key in specs for n in b[key].shape] for b in batches], np.int64)
        buffers = [np.concatenate([batch[key].ravel() for batch in batches]) for key in specs]
        yield *buffers, np.column_stack([sizes.cumsum(axis=0) - sizes, sizes, shapes])


def _cut_up(
    bundles: Callable[[], Iterator[Bundle]], specs: Specs, buffers: Sequence[int]
) -> tf.data.Dataset:
    """The batches in `bundles`. `buffers` says which buffer holds each key of `specs`."""
    keys, ranks = len(specs), [len(shape) for shape, _ in specs.values()]
    row_spec = tf.TensorSpec([2 * keys + sum(ranks)], tf.int64)
    dtypes = dict(zip(buffers, (dtype for _, dtype in specs.values()), strict=True))
    signature = [tf.TensorSpec([None], dtype) for dtype in dtypes.values()]
    element = {key: tf.TensorSpec(*spec) for key, spec in specs.items()}

    def cut(row: tf.Tensor, *flat: tf.Tensor) -> dict[str, tf.Tensor]:
        parts = tf.split(row, [1] * 2 * keys + ranks)
        batch = {}
        for n, key in enumerate(specs):
            array = tf.slice(flat[buffers[n]], parts[n], parts[keys + n])
            batch[key] = array if ranks[n] == 1 else tf.reshape(array, parts[2 * keys + n])
        return batch

    def batches_of(_: tf.Tensor, bundle: Sequence[tf.Tensor]) -> tf.data.Dataset:
        # `Dataset.map` sends even such small ops to a thread pool, which doubles their cost.
        rows = tf.data.Dataset.from_tensor_slices(bundle[-1])
        outputs = tf.nest.flatten(element)
        batches = tf.raw_ops.MapDataset(
            input_dataset=tf.data.experimental.to_variant(rows),
            other_arguments=bundle[:-1],
            f=tf.function(cut, autograph=False).get_concrete_function(row_spec, *signature),
            output_types=[spec.dtype for spec in outputs],
            output_shapes=[spec.shape for spec in outputs],
            use_inter_op_parallelism=False,
            preserve_cardinality=True,
        )
        return tf.data.experimental.from_variant(batches, element)

    table_spec = tf.TensorSpec([None, *row_spec.shape], tf.int64)
    return stream(bundles, [*signature, table_spec]).flat_map(batches_of)


class _Batches(tf.data.Dataset):
    """A dataset of flat dicts, which a Python loop reads at half of the usual cost."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def __iter__(self) -> tf.data.Iterator:
        flat = all(isinstance(spec, tf.TensorSpec) for spec in self.element_spec.values())
        return _Iterator(self) if flat and tf.executing_eagerly() else super().__iter__()


class _Iterator(OwnedIterator):
    """Spares each element TensorFlow's general code for nested structures."""

    def _next_internal(self) -> dict[str, tf.Tensor]:
        if not tf.executing_eagerly():
            return super()._next_internal()
        tensors = tf.raw_ops.IteratorGetNext(
            iterator=self._iterator_resource,
            output_types=self._flat_output_types,
            output_shapes=self._flat_output_shapes,
        )
        return dict(zip(sorted(self._element_spec), tensors, strict=True))
