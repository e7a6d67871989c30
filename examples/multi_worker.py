"""Trains the Transformer in several processes, under MultiWorkerMirroredStrategy.

python -m examples.multi_worker --workers 2 --checkpoints run

Stop it at any time, and run it again with any number of workers. On a real cluster, set TF_CONFIG
and give the same command on every machine: the process is then one worker, and starts no others.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

if not __package__:  # Run by its path, so the checkout is not importable yet.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from examples.loopback import confine_to_loopback
from examples.options import make_parser, parsed


def work(options: argparse.Namespace) -> None:
    """What each worker does. The launcher has no use for TensorFlow, so it is loaded here."""
    import tensorflow as tf

    from examples.train import run

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    task = strategy.cluster_resolver

    def record(step: int, batch: dict[str, tf.Tensor]) -> None:
        if options.record:
            parts = strategy.experimental_local_results(batch["index"])
            seen = [int(index) for part in parts for index in part.numpy().flat if index >= 0]
            with options.record.open("a") as file:
                file.write(json.dumps({"step": step, "worker": task.task_id, "index": seen}) + "\n")

    run(options, strategy, strategy.extended.should_checkpoint, record)
    # A worker that left now could take with it values that another is still to fetch.
    strategy.reduce("SUM", strategy.run(lambda: tf.constant(0.0)), axis=None)


def launch(count: int, arguments: list[str]) -> int:
    """Runs the workers, and stops them all when one fails. Returns the exit status."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        cluster = {"worker": [f"127.0.0.1:{held.getsockname()[1]}" for held in sockets]}
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    workers = []
    try:
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, __file__, *arguments]
            workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}))
            print(f"Worker {index} is process {workers[-1].pid}", flush=True)
        while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
            time.sleep(0.1)
        return int(any(statuses))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--workers", type=int, default=2, help="processes to start")
    parser.add_argument("--record", type=Path, help="a file to list each step's examples in")
    parser.add_argument(
        "--open_ports", action="store_true", help="lets other machines reach the workers' ports"
    )
    launching = "TF_CONFIG" not in os.environ
    given = parser.parse_args()
    if launching and not given.open_ports:
        confine_to_loopback()
    with parsed(parser) as options:
        if not launching:
            return work(options)
        generated = [] if given.files else [*options.files, "--dev", *options.dev]
        sys.exit(launch(options.workers, [*generated, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
