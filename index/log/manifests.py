"""Manifests: lists of a table's large files, which a checkpoint names in place of the files themselves.

Like the checkpoint, they only repeat what the commits say. Each is named by its digest, and is read when it is needed.
"""

import hashlib
import threading
from collections import defaultdict
from dataclasses import dataclass, field

from cachetools import LRUCache, cached
from pydantic import TypeAdapter

from index.objects.interface import Objects
from index.parallel import in_parts
from schemas.errors import GalleryError, MissingObjectError
from schemas.log import FULL_FILE, Manifest, TableFile, TableName
from schemas.snapshot import Snapshot

_FILES_A_MANIFEST = 512
_MOST_UNSEALED = 64  # large files that a checkpoint lists itself, and names of files that have left its manifests
_CACHED_FILES = 1 << 16
_FILES = TypeAdapter(tuple[TableFile, ...])


@dataclass(frozen=True)
class ManifestReader:
    objects: Objects = field(compare=False)

    def __call__(self, manifest: Manifest) -> tuple[TableFile, ...]:
        return _read(self.objects, manifest)


def sealed(objects: Objects, snapshot: Snapshot) -> Snapshot:
    """The same snapshot with its large files in manifests, if enough of them have come or gone."""
    large = [file for file in snapshot.listed if file.size >= FULL_FILE]
    if len(large) + len(snapshot.dropped) <= _MOST_UNSEALED:
        return snapshot
    new: dict[TableName, list[TableFile]] = defaultdict(list)
    for file in large:
        new[file.table].append(file)
    kept = []
    for manifest in snapshot.manifests:
        has_room = manifest.table in new and 2 * manifest.files < _FILES_A_MANIFEST
        if has_room or any(name.endswith(f".{manifest.table}.parquet") for name in snapshot.dropped):
            files = snapshot.files_in(manifest)
            if has_room or len(files) < manifest.files:
                new[manifest.table] += files
                continue
        kept.append(manifest)
    for files in new.values():
        # The parts of a merge differ in their keys, and whole files in their serials. So a reader needs few manifests.
        files.sort(key=lambda file: (file.buckets[0] >> 8, file.serials.start))
        kept += (_written(objects, part) for part in in_parts(files, _FILES_A_MANIFEST))
    small = tuple(file for file in snapshot.listed if file.size < FULL_FILE)
    result = snapshot.model_copy(update={"listed": small, "manifests": tuple(kept), "dropped": frozenset()})
    return result.reading_with(ManifestReader(objects))


def _written(objects: Objects, files: list[TableFile]) -> Manifest:
    data = _FILES.dump_json(tuple(files))
    manifest = Manifest(
        sha256=hashlib.sha256(data).hexdigest(),
        table=files[0].table,
        files=len(files),
        rows=sum(file.rows for file in files),
        buckets=(min(file.buckets[0] for file in files), max(file.buckets[1] for file in files)),
        span=(min(file.serials.start for file in files), max(file.serials.stop for file in files)),
    )
    objects.put(_key(manifest), data)
    return manifest


@cached(
    LRUCache(_CACHED_FILES, getsizeof=len), key=lambda objects, manifest: (objects.uri, manifest), lock=threading.Lock()
)
def _read(objects: Objects, manifest: Manifest) -> tuple[TableFile, ...]:
    try:
        data = objects.get(_key(manifest))
    except MissingObjectError:
        data = b""
    if hashlib.sha256(data).hexdigest() != manifest.sha256:
        raise GalleryError(
            f"{objects.uri}/{_key(manifest)} is missing or damaged. Delete log/checkpoint.json; both are rebuilt."
        )
    return _FILES.validate_json(data)


def _key(manifest: Manifest) -> str:
    return f"manifests/{manifest.sha256[:32]}.json"
