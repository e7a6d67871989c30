"""Large corpora and many workers: python -m benchmarks.scale [corpus | shard]

corpus  250 and 2,500 copies of the WMT shard with 256 descriptors; then resuming, and many workers.
shard   One shard of 4.5 GB.

Each needs 6 GB of disk.
"""

import functools
import itertools
import sys
from pathlib import Path

from benchmarks import consumers, tf_data
from benchmarks.harness import (
    peak_private_megabytes,
    print_table,
    race,
    real_tokens,
    run_parts,
    timed,
    wmt_copies,
)
from datalayer import DataLayer

TOKENS_IN_A_COPY = 561_383
EPOCH = """
import logging, resource, sys, datalayer
from benchmarks.harness import real_tokens
logging.disable()
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
tokens = real_tokens(datalayer.DataLayer(sys.argv[1], max_length=256))
assert tokens == int(sys.argv[2]), tokens
"""


def whole_process(files: str, copies: int) -> list[list[str]]:
    """Reads an epoch in a new process, with indexing and again without."""
    command = [sys.executable, "-c", EPOCH, files, str(copies * TOKENS_IN_A_COPY)]
    timings = {run: timed(lambda: peak_private_megabytes(command)) for run in ("first", "second")}
    return [
        [f"{copies:,}", run, f"{t.wall:.1f}", f"{t.cpu:.1f}", f"{t.amount:.0f}"]
        for run, t in timings.items()
    ]


def print_processes(rows: list[list[str]]) -> None:
    print_table(["Copies", "Run", "Wall s", "CPU s", "Private MB"], rows)


def resuming(layer: DataLayer) -> None:
    def restore(state: dict[str, object]) -> int:
        fresh = layer.replace()
        fresh.load_state_dict(state)
        with iter(fresh) as batches:
            return len(next(batches))

    entrants = {"Making the layer": lambda: DataLayer(layer.corpus, max_length=256).counts.kept}
    for step in 10, len(layer) - 1:
        name = f"From `load_state_dict` to the batch of step {step:,}"
        entrants[name] = functools.partial(restore, layer.state_dict(step))
    rows = [[name, f"{t.wall:.3f}", f"{t.cpu:.3f}"] for name, t in race(entrants, 5).items()]
    print_table(["Resuming, once indexed", "Wall s", "CPU s"], rows)


def workers(layer: DataLayer, files: list[str]) -> None:
    def share(count: int) -> int:
        return real_tokens(layer.replace(num_workers=count, worker_id=count // 2))

    peer = consumers.in_a_function(tf_data.vectorised(files[:100]))
    entrants = {f"1 of {count:,}": functools.partial(share, count) for count in (8, 64, 1024)}
    timings = race({**entrants, "tf.data, alone": lambda: int(peer())}, 5)
    print_table(
        ["Worker", "Million tokens/s", "Wall s", "CPU s"],
        [[n, f"{t.rate / 1e6:.1f}", f"{t.wall:.2f}", f"{t.cpu:.2f}"] for n, t in timings.items()],
    )


def corpus(folder: Path) -> None:
    rows = []
    for copies in 250, 2500:
        files = wmt_copies(folder / str(copies), copies)
        rows += whole_process(str(folder / str(copies)), copies)
    print_processes(rows)
    layer = DataLayer(files, max_length=256)
    resuming(layer)
    workers(layer, files)


def shard(folder: Path) -> None:
    (one,) = map(Path, wmt_copies(folder, 1))
    copies = 4_500_000_000 // one.stat().st_size + 1
    with open(folder / "large", "wb") as large:
        large.writelines(itertools.repeat(one.read_bytes(), copies))
    print_processes(whole_process(str(folder / "large"), copies))


if __name__ == "__main__":
    run_parts(corpus, shard)
