import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from datalayer import DataLayer
from examples.loopback import can_confine
from examples.trainer import Trainer
from examples.transformer import Transformer
from tests.pairs import VOCAB_SIZE, random_pairs, write_pairs

COUNT, SAVE_EVERY = 3000, 10


@contextlib.contextmanager
def launched(*arguments):
    command = [sys.executable, "-m", "examples.multi_worker", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as launcher:
        try:
            yield launcher
        finally:
            if launcher.poll() is None:
                os.killpg(launcher.pid, signal.SIGKILL)


def records(path):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def test_a_job_that_loses_a_worker_resumes_on_three_and_sees_every_example_once(tmp_path):
    if not can_confine():
        pytest.skip("TensorFlow's workers cannot be kept to loopback here")
    train = write_pairs(tmp_path / "train", random_pairs(COUNT))
    dev = write_pairs(tmp_path / "dev", random_pairs(101, seed=1))
    before, after, run = tmp_path / "before", tmp_path / "after", tmp_path / "run"
    job = [train, f"--dev={dev}", "--max_tokens=256", "--width=8", "--depth=1"]
    job += [f"--checkpoints={run}", f"--save_every={SAVE_EVERY}"]

    with launched(*job, "--workers=2", f"--record={before}") as launcher:
        victim = int([launcher.stdout.readline() for _ in range(2)][1].split()[-1])
        deadline = time.monotonic() + 300
        while len(records(before)) < 2 * (SAVE_EVERY + 3):
            assert launcher.poll() is None and time.monotonic() < deadline
            time.sleep(0.005)
        os.kill(victim, signal.SIGKILL)
        assert launcher.wait(60) != 0

    with launched(*job, "--workers=3", f"--record={after}") as launcher:
        output, _ = launcher.communicate(timeout=300)
    assert launcher.returncode == 0

    saved = int(re.search(r"Starting after step (\d+), on 3", output)[1])
    assert saved >= SAVE_EVERY
    counted = [record for record in records(before) if record["step"] <= saved] + records(after)
    assert sorted(index for record in counted for index in record["index"]) == list(range(COUNT))
    steps = [[r["step"] for r in records(after) if r["worker"] == worker] for worker in range(3)]
    assert steps[0] == steps[1] == steps[2]
    assert steps[0][0] == saved + 1

    trainer = Trainer(Transformer(VOCAB_SIZE, start_id=1, width=8, depth=1))
    trainer.resume(DataLayer(train, max_tokens=256, max_length=256), run)
    assert trainer.optimizer.iterations == steps[0][-1]
    reported = float(re.search(r"loss per token: (\S+)", output)[1])
    assert trainer.evaluate(DataLayer(dev, mode="eval")) == pytest.approx(reported, rel=1e-5)
