"""A layer's position inside a `tf.train.Checkpoint`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import tensorflow as tf

if TYPE_CHECKING:
    from datalayer.layer.layer import DataLayer


def position_checkpoint(layer: DataLayer, step: Any) -> tf.train.Checkpoint:
    """Tracks the variable `step`, and the layer's state after that many steps."""
    if not hasattr(step, "assign"):
        raise TypeError(
            f"step must be a variable that follows the trainer, such as optimizer.iterations, "
            f"not {step!r}."
        )
    return tf.train.Checkpoint(step=step, state=_State(layer, step))


class _State(tf.train.experimental.PythonState):
    def __init__(self, layer: DataLayer, step: Any) -> None:
        self._layer, self._step = layer, step

    def serialize(self) -> str:
        return json.dumps(self._layer.state_dict(int(self._step.numpy())))

    def deserialize(self, string_value: str) -> None:
        self._layer.load_state_dict(json.loads(string_value))
