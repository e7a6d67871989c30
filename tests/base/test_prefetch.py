import concurrent.futures
import itertools
import multiprocessing
import random
import subprocess
import sys
import threading
import time

import pytest

from datalayer.base.prefetch import Prefetcher, close_all


def jitter(item):
    time.sleep(random.random() / 5000)
    return item


@pytest.mark.parametrize(("threads", "capacity"), [(1, 1), (4, 1), (4, 3), (3, 16)])
def test_chained_results_keep_their_order(threads, capacity):
    first = Prefetcher(jitter, range(200), threads=threads, capacity=capacity)
    second = Prefetcher(jitter, first, threads=threads, capacity=capacity)
    assert list(second) == list(range(200))


def test_it_runs_ahead_by_its_capacity_and_no_further():
    started = threading.Semaphore(0)
    with Prefetcher(lambda _: started.release(), itertools.count(), threads=4, capacity=3) as ahead:
        assert all(started.acquire(timeout=10) for _ in range(3))
        assert not started.acquire(timeout=0.05)
        next(ahead)
        assert started.acquire(timeout=10)
        assert not started.acquire(timeout=0.05)


@pytest.mark.parametrize("place", ["items", "work"])
def test_an_error_is_raised_at_its_position(place):
    def fail_at_five(item):
        if item == 5:
            raise KeyError("five")
        return jitter(item)

    items = map(fail_at_five if place == "items" else int, itertools.count())
    ahead = Prefetcher(fail_at_five if place == "work" else jitter, items, threads=3)
    assert list(itertools.islice(ahead, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(KeyError, match="five"):
        next(ahead)
    assert list(ahead) == []


def test_stop_iteration_from_the_work_is_not_taken_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Prefetcher(next, [iter([1]), iter([])]))


@pytest.mark.parametrize("close", [Prefetcher.close, lambda ahead: close_all([ahead])])
def test_closing_wakes_every_waiter_while_the_work_is_stuck(close):
    release = threading.Event()
    ahead = Prefetcher(int, Prefetcher(lambda _: release.wait(), range(9), threads=2), threads=2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiters = [pool.submit(list, ahead) for _ in range(3)]
        closing = pool.submit(close, ahead)
        try:
            assert [waiter.result(10) for waiter in waiters] == [[], [], []]
        finally:
            release.set()
        closing.result(10)


def test_abandoned_prefetchers_leave_no_threads():
    before = threading.active_count()
    for _ in range(200):
        next(Prefetcher(abs, Prefetcher(abs, itertools.count(), threads=2), threads=2))
    assert threading.active_count() <= before


def test_exit_is_quiet_with_an_endless_prefetcher_open():
    code = (
        "import itertools; from datalayer.base.prefetch import Prefetcher\n"
        "ahead = Prefetcher(abs, itertools.count(), threads=2); print(next(ahead))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"0\n", b"")


def test_a_forked_child_is_refused_rather_than_left_waiting():
    def child():
        with pytest.raises(RuntimeError, match="fork"):
            next(ahead)
        ahead.close()

    with Prefetcher(abs, itertools.count()) as ahead:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(30)
        assert (process.exitcode, next(ahead)) == (0, 0)


def test_threads_and_capacity_must_be_positive():
    with pytest.raises(ValueError, match="positive"):
        Prefetcher(abs, [], capacity=0)
