"""A copy-on-write layer over a gallery's objects, on which a dry run works."""

from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from index.objects.folder import Folder
from index.objects.interface import Entry, Objects


class Overlay:
    """Reads from `under`, and keeps every write in the `scratch` folder. For use within one process.

    Of the objects in `under`, it sees only those that existed when the overlay was made.
    """

    def __init__(self, under: Objects, scratch: Path) -> None:
        self.uri = under.uri
        self._under = under
        self._over = Folder(scratch)
        # The log is listed first, so that every file that it names is seen.
        self._unchanged = {entry.key: entry for entry in under.entries("log/")}
        self._unchanged |= {entry.key: entry for entry in under.entries() if not entry.key.startswith("log/")}

    def get(self, key: str) -> bytes:
        return self._holder(key).get(key)

    def stat(self, key: str) -> Entry | None:
        return self._holder(key).stat(key)

    def open(self, key: str, size: int) -> pa.NativeFile:
        return self._holder(key).open(key, size)

    def download(self, key: str, target: Path) -> None:
        self._holder(key).download(key, target)

    def local_path(self, key: str) -> Path | None:
        return self._holder(key).local_path(key)

    def cache_folder(self) -> Path | None:
        return self._under.cache_folder()

    def put(self, key: str, data: bytes) -> None:
        self._over.put(key, data)
        self._unchanged.pop(key, None)

    def put_new(self, key: str, data: bytes) -> None:
        self.put(key, data)

    def put_file(self, key: str, path: Path) -> None:
        self._over.put_file(key, path)
        self._unchanged.pop(key, None)

    def create(self, key: str, data: bytes) -> bool:
        return key not in self._unchanged and self._over.create(key, data)

    def copy(self, key: str, new_key: str) -> None:
        draft = self._over.root / ".copy"
        self.download(key, draft)
        self.put_file(new_key, draft)

    def delete(self, key: str) -> None:
        self._unchanged.pop(key, None)
        self._over.delete(key)

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        yield from [entry for entry in list(self._unchanged.values()) if entry.key.startswith(prefix)]
        yield from self._over.entries(prefix)

    def keys_after(self, key: str) -> list[str]:
        folder = key.rpartition("/")[0] + "/"
        return [entry.key for entry in self.entries(folder) if entry.key > key]

    def drop_history(self, prefix: str, in_use: Callable[[], tuple[str, ...]]) -> None:
        """An overlay keeps no old versions or unfinished uploads."""

    def _holder(self, key: str) -> Objects:
        return self._under if key in self._unchanged else self._over
