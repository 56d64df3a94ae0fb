"""Large immutable files that are made, and later mapped into memory, on a local disk."""

import hashlib
import shutil
import threading
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from cachetools import TTLCache

from index.files import file_digest, file_errors, written_whole
from index.objects.interface import Objects
from schemas.errors import DamagedIndexError, GalleryError, MissingObjectError, StorageError
from schemas.log import Blob, TableFile

_READ_BYTES = 16 << 20

_verified: TTLCache[tuple[object, ...], bool] = TTLCache(maxsize=4096, ttl=86400)
_verifying = threading.Lock()


def store_blob(objects: Objects, name: str, path: Path) -> Blob:
    """Store a local file under `name`. The local file may be moved away."""
    blob = Blob(name=name, size=path.stat().st_size, sha256=file_digest(path))
    objects.put_file(name, path)
    return blob


def store_bytes(objects: Objects, name: str, data: bytes) -> Blob:
    objects.put_new(name, data)
    return Blob(name=name, size=len(data), sha256=hashlib.sha256(data).hexdigest())


def local_blob(objects: Objects, blob: Blob) -> Path:
    """The file's path: in the gallery if that is a folder, and otherwise in the cache, fetched and verified."""
    path = objects.local_path(blob.name)
    if path is None:
        path = _cached(objects) / blob.sha256
        if not _has_size(path, blob):
            with file_errors(f"write {path}"):
                _fetch(objects, blob, path)
    if not _has_size(path, blob):
        raise _damaged(objects, blob)
    return path


def verified_blob(objects: Objects, blob: Blob) -> Path:
    """Like `local_blob`, and with every byte checked. A file is hashed again only once it changes, or after a day."""
    path = local_blob(objects, blob)
    with file_errors(f"read {path}"):
        found = path.stat()
        state = path, blob.sha256, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        with _verifying:
            if state in _verified:
                return path
        if file_digest(path) == blob.sha256:
            with _verifying:
                _verified[state] = True
            return path
        if objects.local_path(blob.name):
            raise _damaged(objects, blob)
        path.unlink()  # only this machine's copy is known to be damaged
    return local_blob(objects, blob)


def fault_in(objects: Objects, blob: Blob) -> str | None:
    """Check a stored file's size and digest. Returns what is wrong, such as "is missing", or None if it is intact."""
    digest = hashlib.sha256()
    entry = objects.stat(blob.name)
    if entry is None:
        return "is missing"
    if entry.size != blob.size:
        return f"has {entry.size:,} bytes and should have {blob.size:,}"
    try:
        with objects.open(blob.name, blob.size) as file:
            while part := file.read(_READ_BYTES):
                digest.update(part)
    except MissingObjectError:
        return "is missing"
    return None if digest.hexdigest() == blob.sha256 else "has been altered"


def require_whole(objects: Objects, file: TableFile) -> None:
    """Raise if a table file is damaged. Call this before copying it: the copy's new digest would hide the damage."""
    if fault := fault_in(objects, file):
        raise GalleryError(f"{objects.uri}/{file.name} {fault}. Restore it from a backup.")


def prune_cache(objects: Objects, wanted: Iterable[Blob]) -> None:
    """Delete this machine's cached files of the gallery, except `wanted`: the others may hold erased faces."""
    digests = {blob.sha256 for blob in wanted}
    folder = objects.cache_folder()
    if folder is None:
        return
    for path in folder.glob("*"):
        # A download in progress has the digest and several suffixes for a name.
        if path.name.partition(".")[0] not in digests:
            path.unlink(missing_ok=True)


def drop_cached(objects: Objects, blobs: Iterable[Blob]) -> None:
    """Delete this machine's cached copies of these files."""
    if folder := objects.cache_folder():
        for blob in blobs:
            (folder / blob.sha256).unlink(missing_ok=True)


def scratch_for(objects: Objects, job: str) -> Path:
    """Where a job makes its files: in a folder gallery, on the disk that they will stay on."""
    return objects.local_path(f"data/{job}") or _cached(objects).with_suffix(".scratch") / job


def prune_scratch(objects: Objects, running: Callable[[], Container[str]]) -> None:
    """Delete the scratch folders that killed jobs have left on this machine.

    `running` gives the ids of the running jobs. It is called after the listing, so a job that has just begun is safe.
    """
    cache = objects.cache_folder()
    if cache is None:
        return
    folders = list(cache.with_suffix(".scratch").glob("*"))
    if not folders:
        return
    jobs = running()
    for folder in folders:
        if folder.name not in jobs:
            shutil.rmtree(folder, ignore_errors=True)


def _cached(objects: Objects) -> Path:
    folder = objects.cache_folder()
    assert folder, "a gallery in a bucket has to be opened with a cache"
    return folder


def _fetch(objects: Objects, blob: Blob, path: Path) -> None:
    """Download and verify a blob, under a lock so that only one process of this machine does so."""
    from filelock import FileLock

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if _has_size(path, blob):
            return
        free = shutil.disk_usage(path.parent).free
        if free < blob.size:
            raise StorageError(
                f"An index file of {blob.size / 1e9:.1f} GB does not fit the {free / 1e9:.1f} GB free in "
                f"{path.parent}. Set FACEDEX_CACHE to a larger disk."
            )
        try:
            # The draft is named after the digest, so that `prune_cache` spares it.
            with written_whole(path, draft=path.with_suffix(".draft")) as draft:
                objects.download(blob.name, draft)
                if file_digest(draft) != blob.sha256:
                    raise _damaged(objects, blob)
        except MissingObjectError:
            raise _damaged(objects, blob) from None


def _has_size(path: Path, blob: Blob) -> bool:
    return path.is_file() and path.stat().st_size == blob.size


def _damaged(objects: Objects, blob: Blob) -> DamagedIndexError:
    return DamagedIndexError(
        f"The index file {objects.uri}/{blob.name} is missing or damaged. Run `facedex reindex --full`."
    )
