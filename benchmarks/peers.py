"""Other pipelines on 32 copies of the WMT shard: python -m benchmarks.peers [PART]

batching     An epoch of padded batches from each, and from datalayer in each way of batching.
packing      Rows of 256, beside Grain's first-fit packer.
first_batch  From the start of a process to its first batch.

datalayer and tf.data read the TFRecords. The others are given the ids already decoded and filtered.
"""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import grain
import numpy as np
from infinibatch import iterators

from benchmarks import tf_data
from benchmarks.harness import empty_cache, print_table, race, run_parts, wmt_copies
from datalayer import DataLayer

Pair = Sequence[np.ndarray]
Pipeline = Callable[[], Iterable[Pair]]

NAMES, COPIES, MAX_TOKENS, READ_AHEAD = ("source", "target"), 32, 4096, 10_000
# Grain's docs advise no threads for data that is in memory.
IN_MEMORY = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def ours(files: list[str], **options: Any) -> Iterator[Pair]:
    layer = DataLayer(files, max_tokens=MAX_TOKENS, max_length=tf_data.MAX_LENGTH, **options)
    return ((batch["source"], batch["target"]) for batch in layer)


def decoded(files: list[str]) -> list[Pair]:
    rows = (row for batch in ours(files) for row in zip(*batch, strict=True) if row[0].any())
    pairs: list[Pair] = [[ids[ids > 0] for ids in row] for row in rows]
    return [pairs[n] for n in np.random.default_rng(0).permutation(len(pairs))]


def width_of(pair: Pair) -> int:
    return (max(len(pair[0]), len(pair[1])) + 7) // 8 * 8


def rows_for(longest: Pair) -> int:
    return MAX_TOKENS // width_of(longest) // 8 * 8


def pad(pairs: Sequence[Pair]) -> Pair:
    sides = []
    for side in zip(*pairs, strict=True):
        sides.append(np.zeros((len(side), (max(map(len, side)) + 7) // 8 * 8), np.int32))
        for row, ids in zip(sides[-1], side, strict=True):
            row[: len(ids)] = ids
    return sides


def bucketed(windows: Iterable[Iterable[Pair]]) -> Iterator[Pair]:
    """For the peers that cannot batch by tokens themselves."""
    for window in windows:
        pairs, start = sorted(window, key=width_of, reverse=True), 0
        while start < len(pairs):
            rows = rows_for(pairs[start])
            yield pad(pairs[start : start + rows])
            start += rows


def with_infinibatch(pairs: list[Pair]) -> Iterable[Pair]:
    examples = iterators.NativeCheckpointableIterator(pairs)
    batches = iterators.BucketedReadaheadBatchIterator(examples, READ_AHEAD, width_of, rows_for)
    return iterators.MapIterator(batches, pad)


def with_grain(pairs: list[Pair]) -> Iterable[Pair]:
    examples = grain.MapDataset.source(pairs).shuffle(0).to_iter_dataset(IN_MEMORY)
    return bucketed(examples.batch(READ_AHEAD, batch_fn=list))


def with_datasets(table: datasets.Dataset) -> Iterable[Pair]:
    windows = table.with_format("numpy", dtype=np.int32).iter(READ_AHEAD)
    return bucketed(zip(window["source"], window["target"], strict=True) for window in windows)


def packed_by_grain(pairs: list[Pair]) -> Iterable[Pair]:
    examples = (
        grain.MapDataset.source(pairs).shuffle(0).map(lambda p: dict(zip(NAMES, p, strict=True)))
    )
    rows = grain.experimental.FirstFitPackIterDataset(
        examples.to_iter_dataset(IN_MEMORY),
        length_struct=dict.fromkeys(NAMES, tf_data.MAX_LENGTH),
        num_packing_bins=128,
    )
    return ((b["source"], b["target"]) for b in rows.batch(MAX_TOKENS // tf_data.MAX_LENGTH))


def survey(pipeline: Pipeline) -> tuple[int, list[str]]:
    """The real tokens of an epoch, and its padding, shapes, broken budgets and first wait."""
    started, waited, tokens, shapes = time.perf_counter(), 0.0, 0, []
    for batch in pipeline():
        waited = waited or time.perf_counter() - started
        tokens += sum(map(np.count_nonzero, batch))
        shapes.append(tuple(tuple(ids.shape) for ids in batch))
    places = np.prod(shapes, axis=2)
    over = (places.max(axis=1) > MAX_TOKENS).mean()
    cells = f"{1 - tokens / places.sum():.1%}", len(set(shapes)), f"{over:.0%}", f"{waited:.3f}"
    return tokens, list(map(str, cells))


def compare(pipelines: Mapping[str, Pipeline], rounds: int) -> None:
    surveys = {name: survey(pipeline) for name, pipeline in pipelines.items()}
    tokens, *others = {tokens for tokens, _ in surveys.values()}
    if others:
        sys.exit(f"The pipelines disagree on the number of tokens: {surveys}")
    timings = race({n: lambda p=p: sum(1 for _ in p()) for n, p in pipelines.items()}, rounds)
    print_table(
        ["", "Million tokens/s", "CPU s", "Padding", "Shapes", "Over budget", "First batch, s"],
        [
            [name, f"{tokens / timing.wall / 1e6:.2f}", f"{timing.cpu:.2f}", *surveys[name][1]]
            for name, timing in timings.items()
        ],
    )


def batching(folder: Path) -> None:
    files = wmt_copies(folder / "wmt", COPIES)
    pairs = decoded(files)
    columns = dict(zip(NAMES, map(list, zip(*pairs, strict=True)), strict=True))
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "arrow")
    table = datasets.load_from_disk(folder / "arrow")
    vectorised, per_example = tf_data.vectorised(files), tf_data.per_example(files)
    pipelines: dict[str, Pipeline] = {
        "datalayer": lambda: ours(files),
        "datalayer, 32 shapes": lambda: ours(files, max_shapes=32),
        "datalayer, 16 shapes": lambda: ours(files, max_shapes=16),
        "datalayer, packed": lambda: ours(files, pack=True),
        "tf.data, vectorised": lambda: (row[::2] for row in vectorised),
        "tf.data, per example": lambda: (row[::2] for row in per_example),
        "infinibatch": lambda: with_infinibatch(pairs),
        "Hugging Face datasets": lambda: with_datasets(table),
        "Grain": lambda: with_grain(pairs),
    }
    compare(pipelines, 3)


def packing(folder: Path) -> None:
    files = wmt_copies(folder / "wmt", COPIES)
    by_grain = functools.partial(packed_by_grain, decoded(files))
    compare({"datalayer, packed": lambda: ours(files, pack=True), "Grain, packed": by_grain}, 1)


def first_batch(folder: Path) -> None:
    files = wmt_copies(folder / "wmt", COPIES)
    layer = f"import datalayer; next(iter(datalayer.DataLayer({files}, max_length=256)))"
    peer = f"from benchmarks import tf_data; next(iter(tf_data.vectorised({files})))"

    def run(program: str, compiled: bool = True, indexed: bool = True) -> float:
        if not indexed:
            empty_cache()
        numba_cache = {} if compiled else {"NUMBA_CACHE_DIR": str(folder / str(time.time_ns()))}
        environment = os.environ | numba_cache
        subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, check=True
        )
        return 1

    entrants = {
        "datalayer, compiling and indexing": functools.partial(run, layer, False, False),
        "datalayer, indexing": functools.partial(run, layer, indexed=False),
        "datalayer, index ready": functools.partial(run, layer),
        "tf.data, vectorised": functools.partial(run, peer),
    }
    rows = [[name, f"{t.wall:.2f}", f"{t.cpu:.2f}"] for name, t in race(entrants).items()]
    print_table(["From a new process to its first batch", "Wall s", "CPU s"], rows)


if __name__ == "__main__":
    run_parts(batching, packing, first_batch)
