"""Noticing that a watched folder has been unmounted or replaced, which ends the system's watch without a word."""

import os
import select
from contextlib import ExitStack, suppress
from typing import Self

import psutil

_MOUNT_TABLE = "/proc/self/mounts"  # on Linux, polling it tells of every mount and unmount


class Mounts:
    """A context manager."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._opened = ExitStack()
        self._events = select.poll()

    def __enter__(self) -> Self:
        with suppress(FileNotFoundError):
            self._events.register(self._opened.enter_context(open(_MOUNT_TABLE)), select.POLLPRI)
        self._identity, self._table = self._folder_identity(), _table()
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def have_changed(self) -> bool:
        """Whether the folder, or one within it, may no longer be the one that is watched."""
        if self._folder_identity() != self._identity:
            return True
        if not self._events.poll(0):
            return False
        before, self._table = self._table, _table()
        # A table that is the same after a change means that something was unmounted and mounted again.
        suspects = (before ^ self._table) or self._table
        return any(point != "/" and _overlap(point, self._folder) for point, _ in suspects)

    def _folder_identity(self) -> tuple[int, int] | None:
        with suppress(OSError):
            found = os.stat(self._folder)
            return found.st_dev, found.st_ino
        return None


def _table() -> set[tuple[str, str]]:
    return {(mount.mountpoint, mount.device) for mount in psutil.disk_partitions(all=True)}


def _overlap(a: str, b: str) -> bool:
    return os.path.commonpath([a, b]) in (a, b)
