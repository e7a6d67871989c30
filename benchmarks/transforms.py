"""Times word dropout by `map_rows` against a hand-written `tf.map_fn`, inside `dataset()`."""

import functools
from typing import Any

import tensorflow as tf

from benchmarks.harness import print_race, race, scratch, wmt_copies
from datalayer import DataLayer
from datalayer.tensors import GraphTransform, map_rows

Batch = dict[str, tf.Tensor]

PEER = "tf.map_fn by hand"


def kept(ids: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.boolean_mask(ids, tf.random.stateless_uniform(tf.shape(ids), seed) >= 0.1)


def by_map_rows(batch: Batch, seed: tf.Tensor) -> Batch:
    def drop(example: Batch, seed: tf.Tensor) -> Batch:
        return {**example, "source": kept(example["source"], seed)}

    return map_rows(drop, batch, seed)


def by_hand(batch: Batch, seed: tf.Tensor) -> Batch:
    rows, width = tf.unstack(tf.shape(batch["source"]))

    def drop(row: Any) -> tuple[tf.Tensor, tf.Tensor]:
        ids, length, seed = row
        ids = kept(ids[:length], seed)
        return tf.pad(ids, [[0, width - tf.size(ids)]]), tf.size(ids)

    inputs = batch["source"], batch["source_length"], tf.random.split(seed, rows)
    ids, lengths = tf.map_fn(drop, inputs, fn_output_signature=(tf.int32, tf.int32))
    width = (tf.reduce_max(lengths) + 7) // 8 * 8
    return {**batch, "source": ids[:, :width], "source_length": lengths}


def tokens(dataset: tf.data.Dataset) -> float:
    return sum(int(tf.reduce_sum(b["source_length"] + b["target_length"])) for b in dataset)


def main() -> None:
    with scratch() as folder:
        layer = DataLayer(wmt_copies(folder / "wmt", 8), max_length=256)
        datasets = {
            name: layer.replace(transform=GraphTransform(function)).dataset()
            for name, function in {PEER: by_hand, "map_rows": by_map_rows}.items()
        }
        print_race(race({n: functools.partial(tokens, d) for n, d in datasets.items()}), PEER)


if __name__ == "__main__":
    main()
