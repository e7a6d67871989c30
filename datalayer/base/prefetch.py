"""The one staging mechanism: a bounded, ordered, closable map that runs ahead on threads."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# How long closing waits for a thread that is still inside `work`.
_JOIN_SECONDS = 5.0


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Prefetcher(Generic[Result]):
    """Yields `work(item)` for each item, in order, computed ahead on `threads` threads.

    At most `capacity` items have been drawn from `items` and not yet handed to the consumer.
    An error from `items` or `work` is raised at its position, and closes the prefetcher. Closing,
    which also happens when the last reference goes, wakes every waiter and ends the iteration.
    Prefetchers chain: when `items` is a Prefetcher, it is closed along with this one.

    >>> list(Prefetcher(abs, [-1, 2, -3], threads=2))
    [1, 2, 3]
    """

    def __init__(
        self,
        work: Callable[[Item], Result],
        items: Iterable[Item],
        *,
        threads: int = 1,
        capacity: int | None = None,
    ) -> None:
        capacity = 2 * threads if capacity is None else capacity
        if threads < 1 or capacity < 1:
            raise ValueError(f"threads and capacity must be positive, not {threads}, {capacity}")
        # The threads hold only the line, so that an abandoned prefetcher is collected.
        self._line = _Line(work, iter(items), threads, capacity)
        self._finalize = weakref.finalize(self, self._line.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        try:
            return self._line.take()
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        """Stops the threads and drops what was computed ahead. Any thread may call it."""
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Line:
    """The state that a prefetcher shares with its threads."""

    def __init__(
        self, work: Callable[[Any], Any], items: Iterator[Any], threads: int, capacity: int
    ) -> None:
        self._work, self._items, self._capacity = work, items, capacity
        self._process = os.getpid()
        self._drawing = threading.Lock()
        self._changed = threading.Condition()
        self._done: dict[int, tuple[Any, BaseException | None]] = {}
        self._drawn = self._taken = 0
        self._ended = self._closed = False
        self._threads = [
            threading.Thread(target=self._run, name="datalayer", daemon=True)
            for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def take(self) -> Any:
        if os.getpid() != self._process:
            raise RuntimeError("An iterator does not survive a fork. Make a new one in the child.")
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._taken in self._done)
            if self._closed:
                raise StopIteration
            result, error = self._done.pop(self._taken)
            self._taken += 1
            self._changed.notify_all()
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._changed:
            self._closed = True
            self._done.clear()
            self._changed.notify_all()
        if isinstance(self._items, Prefetcher):
            self._items.close()
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(_JOIN_SECONDS)
        self._items = iter(())

    def _run(self) -> None:
        while self._advance():
            pass

    def _advance(self) -> bool:
        """Draws one item and works on it. Returns whether there may be more."""
        with self._drawing:
            with self._changed:
                self._changed.wait_for(self._may_draw)
                if self._closed or self._ended:
                    return False
                position = self._drawn
                self._drawn += 1
            try:
                item = next(self._items)
            except BaseException as error:  # StopIteration too: the end travels as an error does.
                return self._publish(position, None, error)
        try:
            return self._publish(position, self._work(item), None)
        except StopIteration as error:
            failure = RuntimeError("A staged function raised StopIteration.")
            failure.__cause__ = error
            return self._publish(position, None, failure)
        except BaseException as error:
            return self._publish(position, None, error)

    def _may_draw(self) -> bool:
        return self._closed or self._ended or self._drawn - self._taken < self._capacity

    def _publish(self, position: int, result: Any, error: BaseException | None) -> bool:
        with self._changed:
            if not self._closed:
                self._done[position] = result, error
            self._ended |= error is not None
            self._changed.notify_all()
        return error is None
