"""Trains a small language model in JAX on packed rows. TensorFlow is never loaded.

python -m examples.jax_lm 'shards/train-*'
"""

import argparse

import jax
import jax.numpy as jnp

from datalayer import DataLayer, TFRecords, causal_mask, shift_right

WIDTH, HEADS = 64, 4
Arrays = dict[str, jax.Array]


def initial_weights(layer: DataLayer) -> Arrays:
    shapes = {
        "tokens": (layer.vocab_size, WIDTH),
        "positions": (layer.shapes[0][1], WIDTH),
        "project": (3, WIDTH, HEADS, WIDTH // HEADS),
        "logits": (WIDTH, layer.vocab_size),
    }
    return {
        name: 0.2 * jax.random.normal(jax.random.key(seed), shape)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def mean_loss(weights: Arrays, batch: Arrays, start_id: int) -> jax.Array:
    x = weights["tokens"][shift_right(batch, start_id, "source")]
    x += weights["positions"][batch["source_positions"]]
    query, key, value = jnp.einsum("rtw,pwhd->prthd", x, weights["project"])
    mixed = jax.nn.dot_product_attention(
        query, key, value, mask=causal_mask(batch, "source")[:, None]
    )
    scores = jax.nn.log_softmax((x + mixed.reshape(x.shape)) @ weights["logits"])
    losses = -jnp.take_along_axis(scores, batch["source"][..., None], axis=2)[..., 0]
    return jnp.mean(losses, where=batch["source_segment_ids"] > 0)


@jax.jit  # Packed batches have one shape, so this compiles once.
def update(weights: Arrays, batch: Arrays, start_id: int) -> tuple[Arrays, jax.Array]:
    loss, gradients = jax.value_and_grad(mean_loss)(weights, batch, start_id)
    return jax.tree.map(lambda weight, gradient: weight - gradient, weights, gradients), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="TFRecord shards")
    parser.add_argument("--feature", default="targets", help="the feature that holds the ids")
    options = parser.parse_args()

    corpus = TFRecords(options.files, source=options.feature, target=None)
    layer = DataLayer(corpus, max_tokens=1024, max_length=64, overlong="split", pack=True)
    weights = initial_weights(layer)
    for step, batch in enumerate(layer, 1):
        weights, loss = update(weights, batch, layer.start_id)
        if step % 20 == 1 or step == len(layer):
            print(f"Step {step} of {len(layer)}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
