"""Finds and opens the user's files, on this machine or at an fsspec URL."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from datalayer.base.cache import file_stamp
from datalayer.base.errors import DataError

Path = str | os.PathLike[str]
Files = Path | Sequence[Path]

# Hidden files, what Hadoop, Spark and object stores leave beside data, and a data set's notes.
_NOT_DATA = re.compile(
    r"\..*|.*\.crc|.*\$folder\$|_SUCCESS|_(common_)?metadata|_(committed|started)_.*"
    r"|(README|LICEN[CS]E)(\.md|\.txt|\.rst)?"
)


def is_remote(name: str) -> bool:
    return "://" in name


def normalized(path: Path) -> str:
    """A URL, or an absolute path."""
    name = os.fspath(path).removeprefix("file://")
    return name if is_remote(name) else os.path.abspath(os.path.expanduser(name))


def brief(names: Sequence[str]) -> str:
    """A few words that stand for a list of files."""
    return repr(names[0]) + f" and {len(names) - 1} more" * (len(names) > 1)


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec filesystem of `url`, with nothing remembered, and the path within it."""
    import fsspec

    system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return system, path


def find_files(files: Files) -> list[str]:
    """The files that paths, globs and directories name: each one's sorted, in the order given."""
    patterns = [files] if isinstance(files, str | os.PathLike) else list(files)
    found = []
    for given in patterns:
        pattern = normalized(given)
        names = _find_remote(pattern) if is_remote(pattern) else _find_local(pattern, given)
        data = sorted(name for name in names if not _NOT_DATA.fullmatch(os.path.basename(name)))
        if names == [pattern] and len(patterns) == 1:
            data = names
        if not data and names != [pattern]:
            raise DataError(
                f"No data files match {pattern}. Check the path. Hidden and marker files do not "
                "count, and subfolders need a glob such as folder/**/*."
            )
        found += data
    if not found:
        raise DataError("No data files were given. Pass a path, a glob, a directory or a list.")
    for name in found:
        if not (is_remote(name) or os.path.isfile(name)):
            raise DataError(f"{name} is a pipe, a device or a broken link. Name a real file.")
    return found


def _find_local(pattern: str, given: Path) -> list[str]:
    if os.path.isdir(pattern):
        names = [os.path.join(pattern, name) for name in os.listdir(pattern)]
    elif os.path.exists(pattern):
        names = [pattern]
    else:  # As given, since the name of the working folder is no pattern.
        relative = os.path.expanduser(os.fspath(given).removeprefix("file://"))
        names = list(map(os.path.abspath, glob.glob(relative, recursive=True)))
    return [name for name in names if not os.path.isdir(name)]


def _find_remote(url: str) -> list[str]:
    system, path = filesystem(url)
    with reaching(url):
        if not glob.has_magic(path) or system.exists(path):
            if system.isfile(path):
                return [url]
            path = path.rstrip("/") + "/*"
        listing = system.glob(path, detail=True)
    names = [name for name, facts in listing.items() if facts["type"] == "file"]
    return [system.unstrip_protocol(name) for name in names if not name.endswith("/")]


def exists(name: str) -> bool:
    if not is_remote(name):
        return os.path.isfile(name)
    system, path = filesystem(name)
    with reaching(name):
        return system.isfile(path)


def stamp(name: str) -> tuple[Any, ...]:
    """The file's size, then values that change whenever the file does."""
    if not is_remote(name):
        return file_stamp(name)
    system, path = filesystem(name)
    with reaching(name):
        facts = system.info(path)
    versions = ("etag", "generation", "lastmodified", "last_modified", "mtime", "created")
    version = sorted(str(value) for key, value in facts.items() if key.lower() in versions)
    # A store that does not tell when a file changes gets no entry of the cache used twice.
    return facts["size"] or 0, *(version or ["", os.urandom(8).hex()])


@contextlib.contextmanager
def opened(name: str) -> Iterator[BinaryIO]:
    """The file's bytes as they are stored."""
    if not is_remote(name):
        with open(name, "rb") as file:
            yield file
        return
    system, path = filesystem(name)
    with reaching(name), system.open(path, "rb", block_size=8 << 20) as file:
        yield file


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    """Turns the many errors of storage clients into an OSError that names the URL."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise OSError(
            f"{url}: the transfer failed ({type(error).__name__}: {error}). Check the address and "
            "the credentials, and run again: what was finished is kept."
        ) from error
