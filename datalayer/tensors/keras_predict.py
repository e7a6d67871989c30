"""The arguments that make `predict` give one row for each example, in input order.

Keras joins outputs as they come, so these batches hold consecutive examples and no filler rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from datalayer.plan.geometry import round_up, rows_within
from datalayer.tensors.keras_inputs import keras_batches, strategy_of

if TYPE_CHECKING:
    from datalayer.layer.layer import DataLayer
    from datalayer.layer.settings import Settings


def predict_arguments(
    layer: DataLayer, model: keras.Model, *, start_id: int | None = None
) -> dict[str, Any]:
    """See `DataLayer.for_predict`."""
    if layer.settings.mode == "train" or layer.settings.pack or layer.settings.transform:
        raise ValueError(
            'predict needs each example once, as it is: make the layer with mode="infer" or '
            '"eval", and without pack or transform.'
        )
    if layer.settings.num_workers > 1 and not layer._tf_distributed:
        raise ValueError("predict gives all examples in order. Use layer.replace(num_workers=1).")
    strategy = strategy_of(model)
    convert = keras_batches(layer, model, start_id)
    index, sides = _in_input_order(layer.replace(num_workers=1, epochs=1))
    lengths = np.stack([ids.row_lengths() for ids in sides.values()], axis=1)
    widths = round_up(np.maximum(lengths, 1), layer.settings.pad_to_multiple)

    def inputs(first: tf.Tensor, stop: tf.Tensor, widths: tf.Tensor) -> tuple[Any]:
        batch = {"index": index[first:stop]}
        for column, (name, ids) in enumerate(sides.items()):
            rows = ids[first:stop]
            batch[name] = rows.to_tensor(
                layer.pad_id, shape=tf.stack([stop - first, widths[column]])
            )
            batch[f"{name}_length"] = tf.cast(rows.row_lengths(), tf.int32)
        return (convert(batch)[0],)

    def output_shapes(widths: np.ndarray) -> list[tf.TensorShape]:
        with strategy.scope():
            outputs = model(*inputs(np.int64(0), np.int64(1), widths))
        return [output.shape for output in keras.tree.flatten(outputs)]

    # Outputs for each token join into one array only if all batches are equally wide.
    widest = widths.max(axis=0)
    if output_shapes(widths.min(axis=0)) != output_shapes(widest):
        widths[:] = widest
    cuts = _cuts(widths.max(axis=1).tolist(), layer.settings)
    plan = cuts[:-1], cuts[1:], np.maximum.reduceat(widths, cuts[:-1])
    return {"x": tf.data.Dataset.from_tensor_slices(plan).map(inputs).prefetch(2)}


def _in_input_order(layer: DataLayer) -> tuple[tf.Tensor, dict[str, tf.RaggedTensor]]:
    batches = list(layer)
    if not batches:
        raise ValueError("The layer has no examples left to predict.")
    index = np.concatenate([batch["index"] for batch in batches])
    order = np.argsort(index)[np.count_nonzero(index < 0) :]
    sides = {}
    for name in layer.names:
        ids = np.concatenate([batch[name][batch[name] != layer.pad_id] for batch in batches])
        lengths = np.concatenate([batch[f"{name}_length"] for batch in batches], dtype=np.int64)
        sides[name] = tf.gather(tf.RaggedTensor.from_row_lengths(ids, lengths), order)
    return tf.constant(index[order]), sides


def _cuts(widths: list[int], settings: Settings) -> np.ndarray:
    """Where each batch starts, then where the last one ends."""
    cuts, widest = [0], 0
    for position, width in enumerate(widths):
        widest = max(widest, width)
        room = settings.batch_size or rows_within(
            widest, settings.max_tokens, settings.pad_to_multiple
        )
        if position - cuts[-1] >= room:
            cuts.append(position)
            widest = width
    return np.array([*cuts, len(widths)])
