"""Dtypes and shapes, worked out by tracing: no data is read and no op runs."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def output_specs(function: Callable[..., Any], *input_specs: Any) -> Any:
    """The specs of what `function` returns, nested as it nests them."""
    traced = tf.function(function).get_concrete_function(*input_specs)
    return tf.nest.map_structure(tf.type_spec_from_value, traced.structured_outputs)
