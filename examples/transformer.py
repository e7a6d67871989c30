"""A small Transformer in Keras. Packed and unpacked batches take the same path through it."""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from datalayer import (
    causal_mask,
    cross_attention_mask,
    self_attention_mask,
    shift_right,
    with_segments,
)

Batch = Mapping[str, tf.Tensor]


class Attention(keras.layers.Layer):
    """Multi-head attention in which a query that may see nothing gets zeros."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        self.query, self.key, self.value, self.out = (keras.layers.Dense(width) for _ in range(4))

    def build(self, _: object) -> None:
        for dense in (self.query, self.key, self.value, self.out):
            dense.build((None, None, self.width))

    def call(self, queries: tf.Tensor, memory: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
        depth = self.width // self.heads

        def by_head(x: tf.Tensor) -> tf.Tensor:
            shape = tf.shape(x)
            return tf.transpose(
                tf.reshape(x, [shape[0], shape[1], self.heads, depth]), [0, 2, 1, 3]
            )

        query, key = by_head(self.query(queries) * depth**-0.5), by_head(self.key(memory))
        allowed = tf.cast(allowed, query.dtype)
        scores = tf.matmul(query, key, transpose_b=True) + (allowed[:, None] - 1) * 1e4
        mixed = tf.matmul(tf.nn.softmax(scores), by_head(self.value(memory)))
        mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), tf.shape(queries))
        # A softmax over no keys is spread over all of them, those of other examples too.
        return self.out(mixed * tf.reduce_max(allowed, axis=-1, keepdims=True))


class Block(keras.layers.Layer):
    """Self-attention, then attention to the source if it is a decoder's, then a feed-forward."""

    def __init__(self, width: int, heads: int, decoder: bool) -> None:
        super().__init__()
        self.attentions = [Attention(width, heads) for _ in range(1 + decoder)]
        self.norms = [keras.layers.RMSNormalization() for _ in range(2 + decoder)]
        self.expand = keras.layers.Dense(2 * width, activation="relu")
        self.contract = keras.layers.Dense(width)

    def build(self, _: object) -> None:
        """The parts build themselves when they are first called."""

    def call(
        self,
        x: tf.Tensor,
        allowed: tf.Tensor,
        source: tf.Tensor | None = None,
        source_allowed: tf.Tensor | None = None,
    ) -> tf.Tensor:
        normed = self.norms[0](x)
        x += self.attentions[0](normed, normed, allowed)
        if source is not None:
            x += self.attentions[1](self.norms[1](x), source, source_allowed)
        return x + self.contract(self.expand(self.norms[-1](x)))


class Transformer(keras.Model):
    """Maps a batch with segments and a "decoder_input" to logits, [rows, width, vocabulary]."""

    def __init__(
        self, vocab_size: int, start_id: int, width: int = 64, depth: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        self.start_id, self.width = start_id, width
        self.embedding = keras.layers.Embedding(
            vocab_size, width, embeddings_initializer=keras.initializers.RandomNormal(stddev=0.5)
        )
        self.encoder = [Block(width, heads, decoder=False) for _ in range(depth)]
        self.decoder = [Block(width, heads, decoder=True) for _ in range(depth)]
        self.source_norm, self.target_norm = (keras.layers.RMSNormalization() for _ in range(2))
        self.logits = keras.layers.Dense(vocab_size, dtype="float32")
        ids, length = tf.zeros([1, 1], tf.int32), tf.ones([1], tf.int32)
        sample = {"source": ids, "source_length": length, "target": ids, "target_length": length}
        self(self.features(sample))

    def build(self, _: object) -> None:
        """The parts build themselves when they are first called."""

    def features(self, batch: Batch) -> dict[str, tf.Tensor]:
        """What `call` takes, from a batch of a layer. `layer.for_fit` gives the same."""
        return {**with_segments(batch), "decoder_input": shift_right(batch, self.start_id)}

    def call(self, batch: Batch) -> tf.Tensor:
        source = self.embed(batch["source"], batch["source_positions"])
        allowed = self_attention_mask(batch)
        for block in self.encoder:
            source = block(source, allowed)
        source = self.source_norm(source)

        target = self.embed(batch["decoder_input"], batch["target_positions"])
        allowed, source_allowed = causal_mask(batch), cross_attention_mask(batch)
        for block in self.decoder:
            target = block(target, allowed, source, source_allowed)
        return self.logits(self.target_norm(target))

    def embed(self, ids: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        rates = np.geomspace(1.5, 1e-3, self.width // 2, dtype=np.float32)
        angles = tf.cast(positions, tf.float32)[..., None] * rates
        waves = tf.concat([tf.sin(angles), tf.cos(angles)], axis=-1)
        return self.embedding(ids) + tf.cast(waves, self.compute_dtype)

    def token_losses(self, batch: Batch) -> tf.Tensor:
        """The cross-entropy of each target token, [rows, width], and 0 for padding."""
        features = self.features(batch)
        real = features["target_segment_ids"] > 0
        labels = tf.where(real, batch["target"], 0)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, self(features))
        return tf.where(real, losses, 0.0)

    def translate(self, batch: Batch, width: int) -> tf.Tensor:
        """Greedy translations of an unpacked batch, [rows, width], running on past any EOS."""
        rows = tf.shape(batch["source"])[0]
        ids, length = tf.zeros([rows, width], tf.int32), tf.fill([rows], width)
        for _ in range(width):  # Each pass settles at least one more column.
            logits = self(self.features({**batch, "target": ids, "target_length": length}))
            ids, before = tf.argmax(logits, axis=-1, output_type=tf.int32), ids
            if tf.reduce_all(ids == before):
                break
        return ids
