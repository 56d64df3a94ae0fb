"""This process's own memory."""

import ctypes

import psutil
import pyarrow as pa


def in_use() -> int:
    """Resident bytes, less those of mapped files where the system tells them apart."""
    usage = psutil.Process().memory_info()
    return int(usage.rss - getattr(usage, "shared", 0))


def give_back() -> None:
    """Return freed memory to the system. Allocators otherwise keep it for the thread that had it."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
