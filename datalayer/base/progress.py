"""A progress bar for long work, shown only on a terminal."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

Advance = Callable[[int], object]


@contextlib.contextmanager
def progress(title: str, total: int | None, unit: str = "B") -> Iterator[Advance]:
    """Yields a function that any thread may call with the amount that it has just finished."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(desc=title, total=total, unit=unit, unit_scale=True, delay=0.5, leave=False) as bar:

        def advance(amount: int) -> None:
            with lock:
                bar.update(amount)

        yield advance
