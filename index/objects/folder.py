"""Objects as the files of a folder."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_ISREG

import pyarrow as pa

from index.files import file_errors, written_whole
from index.objects.interface import Entry
from schemas.errors import MissingObjectError


class Folder:
    """`Objects` in a local folder. A write goes to a draft file, which is fsynced and then given its name."""

    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self.uri = str(self.root)

    def get(self, key: str) -> bytes:
        with self._path(key, "read") as path:
            return path.read_bytes()

    def stat(self, key: str) -> Entry | None:
        with suppress(MissingObjectError), self._path(key, "read") as path:
            found = path.stat()
            return entry_of(key, found) if S_ISREG(found.st_mode) else None
        return None

    def open(self, key: str, size: int) -> pa.NativeFile:
        with self._path(key, "read") as path:
            return pa.OSFile(str(path))

    def download(self, key: str, target: Path) -> None:
        with self._path(key, "copy") as path:
            shutil.copyfile(path, target)

    def local_path(self, key: str) -> Path:
        return self.root / key

    def cache_folder(self) -> None:
        return None

    def put(self, key: str, data: bytes) -> None:
        self._write(key, lambda draft: draft.write_bytes(data), os.replace)

    def put_new(self, key: str, data: bytes) -> None:
        self.put(key, data)

    def put_file(self, key: str, path: Path) -> None:
        self._write(key, lambda draft: shutil.move(path, draft), os.replace)

    def create(self, key: str, data: bytes) -> bool:
        created = True

        def link(draft: Path, path: Path) -> None:
            nonlocal created
            try:
                os.link(draft, path)  # unlike a rename, this fails if the name is taken
            except FileExistsError:
                created = False

        self._write(key, lambda draft: draft.write_bytes(data), link)
        return created

    def copy(self, key: str, new_key: str) -> None:
        self._write(new_key, lambda draft: os.link(self.root / key, draft), os.replace)

    def delete(self, key: str) -> None:
        with self._path(key, "delete") as path:
            path.unlink(missing_ok=True)
        # Remove the folders that are now empty. A top-level folder stays, since other jobs may be about to write there.
        for parent in Path(key).parents[:-2]:
            with suppress(OSError):  # the folder is not empty
                (self.root / parent).rmdir()

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        for folder, _, names in os.walk(self.root / prefix):
            for name in names:
                path = Path(folder, name)
                try:
                    yield entry_of(path.relative_to(self.root).as_posix(), path.stat())
                except FileNotFoundError:
                    continue  # deleted or renamed since the folder was read

    def keys_after(self, key: str) -> list[str]:
        folder, _, last = key.rpartition("/")
        with suppress(MissingObjectError), self._path(folder, "list") as path:
            return [f"{folder}/{name}" for name in os.listdir(path) if name > last]
        return []

    def drop_history(self, prefix: str, in_use: Callable[[], tuple[str, ...]]) -> None:
        """A folder keeps no old versions or unfinished uploads."""

    def _write(self, key: str, fill: Callable[[Path], object], publish: Callable[[Path, Path], None]) -> None:
        """Write atomically and durably: `fill` makes the draft file, and `publish` gives it the key's name."""
        with self._path(key, "write") as path:
            if not path.parent.is_dir():
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)  # faces are personal data
                path.parent.mkdir(parents=True, exist_ok=True)
                for parent in Path(key).parents:
                    _flush(self.root / parent)
            with written_whole(path, publish) as draft:
                fill(draft)
                _flush(draft)
            _flush(path.parent)

    @contextmanager
    def _path(self, key: str, action: str) -> Iterator[Path]:
        """Yield the key's path, and turn an OSError in the block into a StorageError."""
        path = self.root / key
        with file_errors(f"{action} {path}"):
            yield path


def entry_of(key: str, stat: os.stat_result) -> Entry:
    # The change time catches tools that edit a file and then restore its modification time.
    return Entry(key, stat.st_size, f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}")


def _flush(path: Path) -> None:
    """Fsync a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
