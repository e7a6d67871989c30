"""Real tokens per second in training the example Transformer, fed in three ways.

python -m benchmarks.training [--width 64] [--steps 8] [--rounds 7]

Ids are folded into a small vocabulary, so that a step on a CPU takes well under a second.
"""

import argparse
import functools
import itertools
from collections.abc import Callable

import tensorflow as tf

from benchmarks import harness, tf_data
from benchmarks.tf_data import OUTPUTS
from datalayer import DataLayer
from examples.trainer import Trainer
from examples.transformer import Batch, Transformer

PEER = "tf.data per_example"
VOCAB_SIZE = 1024
# tf.data's first batches all come from its commonest buckets, and are not typical.
SKIPPED = 200


def training(dataset: tf.data.Dataset, width: int, steps: int) -> Callable[[], float]:
    """A function that trains a model of its own for `steps` more steps, and counts the tokens."""
    trainer = Trainer(Transformer(VOCAB_SIZE, 0, width))

    @tf.function(input_signature=[dataset.element_spec])
    def step(batch: Batch) -> tf.Tensor:
        ids = {side: tf.cast(batch[side] % VOCAB_SIZE, tf.int32) for side in ("source", "target")}
        trainer.strategy.run(trainer.update, ({**batch, **ids},))
        return tf.reduce_sum(batch["source_length"] + batch["target_length"])

    batches = iter(dataset.skip(SKIPPED))
    step(next(batches))
    return lambda: sum(int(step(batch)) for batch in itertools.islice(batches, steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64, help="of the model")
    parser.add_argument("--steps", type=int, default=8, help="in each round")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with harness.scratch() as folder:
        files = harness.wmt_copies(folder, 32)
        layer = functools.partial(DataLayer, files, max_tokens=4096, max_length=tf_data.MAX_LENGTH)
        feeds = {
            PEER: tf_data.per_example(files).map(lambda *row: dict(zip(OUTPUTS, row, strict=True))),
            "plain layer": layer().dataset(),
            "packed layer": layer(pack=True).dataset(),
        }
        work = {name: training(feed, options.width, options.steps) for name, feed in feeds.items()}
        # Batches differ in cost, so the rounds are added up. They take turns, to share any drift.
        rounds = [
            {name: harness.timed(run) for name, run in work.items()} for _ in range(options.rounds)
        ]
    totals = {
        name: harness.Timing(
            *(sum(getattr(run[name], part) for run in rounds) for part in ("amount", "wall", "cpu"))
        )
        for name in feeds
    }
    harness.print_table(
        ["Fed by", "Real tokens/s", "Ratio", "Real tokens a step", "Wall s", "CPU s"],
        [
            [
                name,
                f"{total.rate:,.0f}",
                f"{total.rate / totals[PEER].rate:.2f}x",
                f"{total.amount / options.steps / options.rounds:,.0f}",
                f"{total.wall:.1f}",
                f"{total.cpu:.1f}",
            ]
            for name, total in totals.items()
        ],
    )


if __name__ == "__main__":
    main()
