"""Read-only memory maps that hold no file descriptor, so that thousands can be open at once."""

import ctypes
import errno
import mmap
import os
import weakref

import numpy as np
from numpy.typing import NDArray

# Python's own mmap keeps a duplicate of the descriptor before version 3.13.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Region:
    """Owns a map, and shows it to NumPy."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1"}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(path: str | os.PathLike[str], size: int | None = None) -> NDArray[np.uint8]:
    """A file's bytes, up to `size` of them. The map lasts as long as the array or a view of it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        available = os.fstat(descriptor).st_size
        size = available if size is None else min(size, available)
        if not size:
            return np.frombuffer(b"", np.uint8)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    finally:
        os.close(descriptor)
    if address == -1:
        code = ctypes.get_errno()
        remedy = ". Raise vm.max_map_count, or merge the files with `datalayer prepare`"
        raise OSError(code, os.strerror(code) + remedy * (code == errno.ENOMEM), os.fspath(path))
    return np.asarray(_Region(address, size))
