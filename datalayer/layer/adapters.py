"""The methods of a layer that face TensorFlow, which is loaded when one of them is first called."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tensorflow as tf


class Adapters:
    """A base of `DataLayer`. What it stores is named `_tf...`, and is left out of copies."""

    def dataset(self: Any) -> "tf.data.Dataset":
        """The batches as a dataset. Each of its iterators starts from the layer's position."""
        from datalayer.tensors.dataset import make_dataset

        return make_dataset(self)
