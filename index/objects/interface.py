"""The one interface over a folder and an S3 prefix."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import pyarrow as pa


class Entry(NamedTuple):
    """An object as a listing describes it."""

    key: str
    size: int
    version: str  # changes whenever the bytes may have changed


class Objects(Protocol):
    """An object store. Keys are relative and use `/`. A write is atomic, and is durable when it returns.

    Failures are raised as `StorageError` and its subclasses. An instance is pickled, to be sent to Ray workers.
    """

    uri: str

    def get(self, key: str) -> bytes: ...

    def stat(self, key: str) -> Entry | None:
        """None only if the store says that there is no such object."""

    def open(self, key: str, size: int) -> pa.NativeFile:
        """Open for random access, fetching only what is read."""

    def download(self, key: str, target: Path) -> None: ...

    def local_path(self, key: str) -> Path | None:
        """Where the object lies, if it is a file of this machine."""

    def cache_folder(self) -> Path | None:
        """Where this machine caches the objects that have no local path. None if every object has a local path."""

    def put(self, key: str, data: bytes) -> None: ...

    def put_new(self, key: str, data: bytes) -> None:
        """Put under a key that nothing else can have used. A role that may not replace objects may do this."""

    def put_file(self, key: str, path: Path) -> None:
        """Store a file, which may be moved away in doing so."""

    def create(self, key: str, data: bytes) -> bool:
        """Put if absent. False means that the key exists, possibly through a retry of this very call."""

    def copy(self, key: str, new_key: str) -> None: ...

    def delete(self, key: str) -> None: ...

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """Everything under a prefix that is empty or ends in `/`, in no stated order."""

    def keys_after(self, key: str) -> list[str]:
        """The keys in the folder of `key` that sort after it, in any order. The folder must have no subfolders."""

    def drop_history(self, prefix: str, in_use: Callable[[], tuple[str, ...]]) -> None:
        """Remove the store's own old versions under `prefix`, and its unfinished uploads there.

        Uploads under the prefixes that `in_use` returns are spared.
        """
