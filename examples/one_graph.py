"""One step function that takes a batch of tokens and a tile of visibilities, and learns from both.

python -m examples.one_graph
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from datalayer import DataLayer
from datalayer.tensors.feed import StagedFeed
from datalayer.visibility import predict, visibility_feed
from examples.corpus import write_corpus

TRUE_FLUX, STEPS, WIDTH = 2.5, 100, 32


def make_feed(rows: int = 1024, channels: int = 8) -> StagedFeed:
    """An endless feed of a noisy observation of one source, with a sky model of unit flux."""
    random = np.random.default_rng(0)
    arrays = {
        "uvw": random.normal(size=(rows, 3)) * 500,
        "frequency": np.linspace(1.0e9, 1.4e9, channels),
        "point_lm": np.array([[0.01, -0.02]]),
        "point_stokes": np.tile([1.0, 0, 0, 0], (1, channels, 1)),
    }
    noise = random.normal(size=(rows, channels, 4, 2)) @ [0.1, 0.1j]
    observed = {"observed_vis": TRUE_FLUX * predict(**arrays).numpy() + noise}
    return visibility_feed([arrays, observed], tile={"row": 256}, epochs=None)


class Model:
    """A translator that guesses a word from the one before and the source text, and a flux."""

    def __init__(self, vocab_size: int, feed: StagedFeed) -> None:
        random = np.random.default_rng(0)
        self.feed = feed
        self.source, self.previous, self.output = (
            tf.Variable(random.normal(0, 0.3, (vocab_size, WIDTH)), dtype=tf.float32) for _ in "spo"
        )
        self.flux = tf.Variable(1.0, dtype=tf.float64)

    def step(self, batch: dict[str, tf.Tensor], tile: dict[str, Any]) -> dict[str, tf.Tensor]:
        """One step of gradient descent on both."""
        variables = [self.source, self.previous, self.output, self.flux]
        with tf.GradientTape() as tape:
            loss = self.sequence_loss(batch)
            stokes = self.flux * np.tile([1.0, 0, 0, 0], (1, self.feed.schema.dims["chan"], 1))
            outputs = self.feed.compute(tile, point_stokes=stokes)
            samples = tf.cast(tf.size(outputs["model_vis"]), tf.float64)
            total = 2 * tf.cast(loss, tf.float64) + 0.1 * outputs["chi_squared"] / samples
        for variable, gradient in zip(variables, tape.gradient(total, variables), strict=True):
            variable.assign_sub(tf.convert_to_tensor(gradient))
        return {"loss": loss, **outputs}

    def sequence_loss(self, batch: dict[str, tf.Tensor]) -> tf.Tensor:
        source_mask, target_mask = (
            tf.sequence_mask(batch[f"{side}_length"], tf.shape(batch[side])[1], tf.float32)
            for side in ("source", "target")
        )
        source = tf.gather(self.source, batch["source"])
        context = tf.reduce_mean(source * source_mask[..., None], axis=1)
        previous = tf.gather(self.previous, tf.pad(batch["target"], [[0, 0], [1, 0]])[:, :-1])
        logits = tf.tanh(context[:, None] + previous) @ tf.transpose(self.output)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["target"], logits)
        return tf.reduce_sum(losses * target_mask) / tf.reduce_sum(target_mask)


def main() -> tuple[list[float], float]:
    """Returns the loss at each step, and the fitted flux."""
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), train=2000)
        layer, feed = DataLayer(f"{folder}/train-*", max_tokens=1024, epochs=None), make_feed()
        batches, model, losses = layer.dataset(), Model(layer.vocab_size, feed), []
        step = tf.function(model.step, input_signature=[batches.element_spec, feed.element_spec])
        for number, batch, tile in zip(range(STEPS), batches, feed, strict=False):
            outputs = step(batch, tile)
            losses.append(float(outputs["loss"]))
            if number % 10 == 0:
                print(
                    f"step {number:3}  loss {losses[-1]:.3f}  chi_squared "
                    f"{outputs['chi_squared']:9.1f}  flux {model.flux.numpy():.3f}"
                )
    print(f"Fitted a flux of {model.flux.numpy():.3f} Jy to a source of {TRUE_FLUX} Jy.")
    return losses, float(model.flux)


if __name__ == "__main__":
    main()
