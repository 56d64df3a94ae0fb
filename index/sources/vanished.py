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
_MOST_LOOKS = 1000  # folders that are checked on a disk
_MOST_REQUESTS = 8  # folders that are checked in buckets

_Tree = dict[str, "_Tree"]


def vanished_folders(view: View) -> list[str]:
    """The topmost folders that the gallery has photos from and that are gone, judged by a sample of its photos.

    Sources lie near the top of the tree, so folders are checked breadth first, up to a limit. Buckets are checked only
    if the gallery is in a bucket too, since otherwise this machine may have no way to reach them.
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
    """The folders of a sample of the ingested photos, which is taken from the largest table files."""
    files = sorted(view.snapshot.table("photos"), key=lambda file: -file.rows)[:_MOST_FILES]
    folders: set[str] = set()
    for file in files:
        first_rows = range(min(file.rows, _SAMPLE // len(files)))
        for rows in read_file(view.objects, file, ["photo", "version"], stretch=first_rows):
            ingested = kept(rows, ~nulls(rows, "version") & live_rows(rows, view.dead))
            folders.update(photo.rpartition("/")[0] for photo in ingested["photo"].to_pylist())
    return folders


def _vanished(top: str, tree: _Tree, looks: int) -> Iterator[str]:
    """Check at most `looks` folders of the tree, breadth first, and yield the topmost that are gone."""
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
    """Whether the folder is surely gone. An empty folder counts, since that is what an unmounted disk leaves."""
    with suppress(OSError, FacedexError):  # any other error leaves it unknown
        try:
            if folder.startswith("s3://"):
                return next(open_objects(folder).entries(), None) is None
            with os.scandir(folder) as items:
                return next(items, None) is None
        except FileNotFoundError, NotADirectoryError, MissingBucketError:
            return True
    return False
