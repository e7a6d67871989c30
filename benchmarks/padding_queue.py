"""PaddingQueue beside tf.queue.PaddingFIFOQueue, both driven from Python threads."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.harness import print_table, race
from datalayer import PaddingQueue

NAMES, CAPACITY, EXAMPLES = ["source", "target"], 256, 12_800
PEER = "tf.queue.PaddingFIFOQueue"


def drive(make_queue: Callable[[], Any], examples: list[Any], rows: int, threads: int) -> int:
    """Passes `examples` through a queue, with that many producers and as many consumers."""
    queue = make_queue()

    def produce(first: int) -> None:
        for example in examples[first::threads]:
            queue.enqueue(example)

    def consume(_: int) -> None:
        for _ in range(len(examples) // rows // threads):
            queue.dequeue_many(rows)

    with concurrent.futures.ThreadPoolExecutor(2 * threads) as pool:
        for job in [pool.submit(work, n) for work in (produce, consume) for n in range(threads)]:
            job.result()
    return len(examples)


def main() -> None:
    random = np.random.default_rng(0)
    queues = {
        PEER: lambda: tf.queue.PaddingFIFOQueue(CAPACITY, [tf.int32] * 2, [[None]] * 2, NAMES),
        "PaddingQueue": lambda: PaddingQueue(CAPACITY, pad_to_multiple=1),
    }
    table = []
    for form, longest, rows, threads in [
        (np.int32, 60, 32, 1),
        (np.ndarray.tolist, 60, 32, 1),
        (np.int32, 60, 32, 4),
        (np.int32, 2000, 32, 1),
        (np.int32, 60, 4, 1),
    ]:
        examples = [
            {name: form(random.integers(1, 32_000, length)) for name in NAMES}
            for length in random.integers(1, longest, EXAMPLES)
        ]
        timings = race(
            {n: functools.partial(drive, q, examples, rows, threads) for n, q in queues.items()}
        )
        kind, peer = "Arrays" if form is np.int32 else "Lists", timings[PEER].rate
        cells = [
            f"{t.rate:,.0f} ({t.rate / peer:.1f}x, {t.cpu:.2f} CPU s)" for t in timings.values()
        ]
        table.append([f"{kind} of up to {longest} ids", rows, f"{threads} + {threads}", *cells])
    print("Examples a second, each with a source and a target.\n")
    print_table(["Examples", "Rows a batch", "Threads", *queues], table)


if __name__ == "__main__":
    main()
