"""The command line that the Transformer's trainers share."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from datalayer import DataError, DataLayer, TFRecords


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", help="TFRecord shards (default: a generated corpus)")
    add("--dev", nargs="+", help="shards to evaluate on")
    add("--source", default="inputs", help="the feature that holds the source ids")
    add("--target", default="targets", help="the feature that holds the target ids")
    add("--pad_id", type=int, help="needed if 0 is a real id")
    add("--max_tokens", type=int, default=1024, help="the budget of each replica")
    add("--max_length", type=int, help="longer pairs are left out (default: at most 256)")
    add("--max_shapes", type=int, help="limits the number of batch shapes")
    add("--pack", action="store_true", help="packs pairs into rows of max_length")
    add("--epochs", type=int, default=1)
    add("--width", type=int, default=64, help="of the model")
    add("--depth", type=int, default=2, help="of the model")
    add("--checkpoints", type=Path, help="a folder to save to and resume from")
    add("--save_every", type=int, default=100, help="steps between checkpoints")
    return parser


@contextlib.contextmanager
def parsed(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None = None
) -> Iterator[argparse.Namespace]:
    """The options. If they name no files, a generated corpus lasts until the block ends."""
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if not options.files:
            from examples.corpus import write_corpus  # It loads TensorFlow.

            write_corpus(Path(folder))
            options.files, options.dev = [f"{folder}/train-*"], [f"{folder}/dev-*"]
        try:
            yield options
        except DataError as error:
            sys.exit(str(error))


def make_layers(options: argparse.Namespace) -> tuple[DataLayer, DataLayer | None]:
    """The layers for training and, if there are shards for it, for evaluation."""
    common = {
        "max_tokens": options.max_tokens,
        "max_length": options.max_length or min(256, options.max_tokens),
        "overlong": "drop",
        "max_shapes": options.max_shapes,
        "pack": options.pack,
    }
    features = options.source, options.target
    train = DataLayer(
        TFRecords(options.files, *features), epochs=options.epochs, pad_id=options.pad_id, **common
    )
    if not options.dev:
        return train, None
    dev = DataLayer(TFRecords(options.dev, *features), mode="eval", pad_id=train.pad_id, **common)
    return train, dev


def vocab_size(*layers: DataLayer | None) -> int:
    """One size that covers every id of every side."""
    return max(layer.vocab_size for layer in layers if layer is not None)
