"""Finding the folders that a gallery has photos from and that are no longer there."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from index.objects.opening import open_objects
from index.tables.parquet import kept, live_rows, nulls, read_file
from index.tables.view import View
from schemas.errors import FacedexError, MissingBucketError

_SAMPLE = 50_000  # photos; files are in hash order, so the first rows of each are a random sample
_MOST_FILES = 32
_MOST_LOOKS, _MOST_REQUESTS = 1000, 8  # at folders on a disk, and in a bucket

_Tree = dict[str, "_Tree"]


def vanished_folders(view: View) -> list[str]:
    """The topmost such folders. Sources lie near the top, so the looks go level by level until they are used up.

    Buckets are looked at only if the gallery is in one too, since otherwise this machine may have no way to them.
    """
    on_disk: _Tree = {}
    in_buckets: _Tree = {}
    for folder in _some_folders(view):
        node = in_buckets if folder.startswith("s3://") else on_disk
        for name in filter(None, folder.removeprefix("s3://").split("/")):
            node = node.setdefault(name, {})
    found = list(_vanished("", on_disk, _MOST_LOOKS))
    if not view.objects.local_path(""):
        found += _vanished("s3:/", in_buckets, _MOST_REQUESTS)
    return sorted(found)


def _some_folders(view: View) -> set[str]:
    files = sorted(view.snapshot.table("photos"), key=lambda file: -file.rows)[:_MOST_FILES]
    folders: set[str] = set()
    for file in files:
        first_rows = range(min(file.rows, _SAMPLE // len(files)))
        for rows in read_file(view.objects, file, ["photo", "version"], stretch=first_rows):
            ingested = kept(rows, ~nulls(rows, "version") & live_rows(rows, view.dead))
            folders.update(photo.rpartition("/")[0] for photo in ingested["photo"].to_pylist())
    return folders


def _vanished(top: str, tree: _Tree, looks: int) -> Iterator[str]:
    waiting = deque((f"{top}/{name}", below) for name, below in tree.items())
    for _ in range(looks):
        if not waiting:
            return
        folder, below = waiting.popleft()
        if _is_gone(folder):
            yield folder
        else:
            waiting += ((f"{folder}/{name}", further) for name, further in below.items())


def _is_gone(folder: str) -> bool:
    """An empty folder counts, since that is what an unmounted disk leaves."""
    with suppress(OSError, FacedexError):  # it cannot be told
        try:
            if folder.startswith("s3://"):
                return next(open_objects(folder).entries(), None) is None
            with os.scandir(folder) as items:
                return next(items, None) is None
        except (FileNotFoundError, NotADirectoryError, MissingBucketError):
            return True
    return False
