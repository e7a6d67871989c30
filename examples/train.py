"""Trains the Transformer on any shards of source and target ids, on all local GPUs or the CPU.

python -m examples.train 'shards/train-*' --dev 'shards/dev-*' --checkpoints run
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

if not __package__:  # Run by its path, so the checkout is not importable yet.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from examples.options import make_layers, make_parser, parsed, vocab_size
from examples.trainer import Trainer
from examples.transformer import Batch, Transformer


def run(
    options: argparse.Namespace,
    strategy: tf.distribute.Strategy,
    chief: bool = True,
    after_step: Callable[[int, Batch], None] = lambda step, batch: None,
) -> None:
    """Resumes, trains and evaluates. Only the chief saves and prints."""
    train, dev = make_layers(options)
    with strategy.scope():
        model = Transformer(vocab_size(train, dev), train.start_id, options.width, options.depth)
        trainer = Trainer(model)
        manager = options.checkpoints and trainer.resume(train, options.checkpoints)

    say = print if chief else lambda *_, **__: None
    say(f"Starting after step {train.step}, on {strategy.num_replicas_in_sync} replica(s)")
    for step, loss, batch in trainer.train(train):
        after_step(step, batch)
        last = train.step + len(train)
        if step % 20 == 0 or step in (train.step + 1, last):
            say(f"Step {step} of {last}: loss {float(loss):.3f}", flush=True)
        if manager and chief and (step % options.save_every == 0 or step == last):
            manager.save(step)
    if dev is not None:
        say(f"Evaluation loss per token: {trainer.evaluate(dev):.6f}")


if __name__ == "__main__":
    several = len(tf.config.list_physical_devices("GPU")) > 1
    with parsed(make_parser(__doc__)) as options:
        run(options, tf.distribute.MirroredStrategy() if several else tf.distribute.get_strategy())
