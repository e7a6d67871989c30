"""A training loop for the Transformer, under any `tf.distribute` strategy or none."""

from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

from datalayer import DataLayer
from examples.transformer import Batch, Transformer


class Trainer:
    """Holds a model and its optimizer. Make it, and the model, inside the strategy's scope."""

    def __init__(self, model: Transformer, learning_rate: object = 3e-3) -> None:
        self.model = model
        self.strategy = tf.distribute.get_strategy()
        self.optimizer = keras.optimizers.Adam(learning_rate, beta_2=0.98)
        self.optimizer.build(model.trainable_variables)

    def resume(self, layer: DataLayer, folder: Path) -> tf.train.CheckpointManager:
        """Restores the model, the optimizer and the layer's position, if `folder` has them."""
        checkpoint = tf.train.Checkpoint(
            model=self.model.variables,  # A checkpoint does not find Keras layers kept in lists.
            optimizer=self.optimizer.variables,
            data=layer.checkpoint(self.optimizer.iterations),
        )
        manager = tf.train.CheckpointManager(checkpoint, str(folder), max_to_keep=2)
        manager.restore_or_initialize()
        return manager

    def train(self, layer: DataLayer) -> Iterator[tuple[int, tf.Tensor, Batch]]:
        """Trains from the layer's position. Yields each step's number, loss and batch."""
        dataset = layer.distribute(self.strategy)

        @tf.function(input_signature=[dataset.element_spec])
        def step(batch: Batch) -> tf.Tensor:
            return self.strategy.reduce("SUM", self.strategy.run(self.update, (batch,)), axis=None)

        for number, batch in enumerate(dataset, layer.step + 1):
            yield number, step(batch), batch

    def update(self, batch: Batch) -> tf.Tensor:
        """One replica's part of a step.

        Replicas hold different numbers of tokens, perhaps none. So each divides by the count over
        all of them, and their gradients add up to that of the mean loss per token.
        """
        tokens = tf.cast(tf.reduce_sum(batch["target_length"]), tf.float32)
        all_tokens = tf.distribute.get_replica_context().all_reduce("SUM", tokens)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.model.token_losses(batch)) / tf.maximum(all_tokens, 1)
        weights = self.model.trainable_variables
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    def evaluate(self, layer: DataLayer) -> float:
        """The mean loss per target token, over all replicas."""
        dataset = layer.distribute(self.strategy)

        def sums(batch: Batch) -> tf.Tensor:
            tokens = tf.cast(tf.reduce_sum(batch["target_length"]), tf.float32)
            return tf.stack([tf.reduce_sum(self.model.token_losses(batch)), tokens])

        @tf.function(input_signature=[dataset.element_spec])
        def step(batch: Batch) -> tf.Tensor:
            return self.strategy.reduce("SUM", self.strategy.run(sums, (batch,)), axis=None)

        loss, tokens = sum(tf.cast(step(batch), tf.float64) for batch in dataset)
        return float(loss / tokens)
