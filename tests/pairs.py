"""Small corpora, written by TensorFlow itself, and strategies for the tests of training."""

import numpy as np
import tensorflow as tf

VOCAB_SIZE = 40


def random_pairs(count, longest=20, seed=0):
    """Pairs of ids from 3 up, each side ending with EOS, which is 1."""
    rng = np.random.default_rng(seed)
    return [
        tuple([*rng.integers(3, VOCAB_SIZE, rng.integers(longest)).tolist(), 1] for _ in range(2))
        for _ in range(count)
    ]


def write_pairs(path, pairs):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for pair in pairs:
            example = tf.train.Example()
            for key, ids in zip(("inputs", "targets"), pair, strict=True):
                example.features.feature[key].int64_list.value[:] = ids
            writer.write(example.SerializeToString())
    return str(path)


def examples_of(index):
    """The real entries of a batch's index."""
    return [int(number) for number in np.ravel(index) if number >= 0]


def mirrored(devices):
    """TensorFlow's default collectives allow only one number of replicas in a process."""
    return tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
