"""Times `datalayer preview` against `import tensorflow`, on small and huge corpora."""

import argparse
import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import empty_cache, print_table, race, real_data, scratch, wmt_copies

PEER = "import tensorflow"


def python(*arguments: object) -> float:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return 1


def preview(*arguments: object) -> Callable[[], float]:
    """A first look at a corpus: nothing of it is in the cache."""

    def run() -> float:
        empty_cache()
        return python("-m", "datalayer", "preview", *arguments, "--max_length=256")

    return run


def long_text(source: Path, path: Path, copies: int) -> Path:
    path.write_bytes(source.read_bytes() * copies)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=250, help="copies in each huge corpus")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    copies, data = arguments.copies, real_data()
    subwords = f"--vocab={data}/wmt_tfrecord/mlperf.ende.subwords.vocab"
    model = f"--vocab={data}/vocab/t5_small.model"
    text = [data / "text_ende" / f"{side}-train.txt" for side in ("src", "tgt")]
    # Without cached bytecode, importing TensorFlow takes several times as long as users see.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with scratch() as folder:
        shards = wmt_copies(folder / "wmt", copies)
        long = [long_text(path, folder / path.name, copies) for path in text]
        entrants = {
            PEER: functools.partial(python, "-c", PEER),
            "The WMT shard": preview(shards[0], subwords),
            f"{copies} copies, sampled": preview(*shards, subwords),
            f"{copies} copies, --full": preview(*shards, subwords, "--full"),
            "10,000 pairs of text": preview(*text, model),
            f"{copies} copies of the text, sampled": preview(*long, model),
        }
        for name in list(entrants)[:2]:  # Fills the caches of Python and Numba.
            entrants[name]()
        timings = race(entrants, arguments.rounds)
    print_table(
        ["", "Wall s", "CPU s", "Time against the import"],
        [
            [name, f"{t.wall:.2f}", f"{t.cpu:.2f}", f"{t.wall / timings[PEER].wall:.2f}"]
            for name, t in timings.items()
        ],
    )


if __name__ == "__main__":
    main()
