"""Where photos come from: a folder or an S3 prefix."""

import itertools
import logging
import mimetypes
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from index.store.folder import Folder, entry_of
from index.store.objects import Entry, open_objects
from schemas.errors import CredentialsError, DeniedError, InputError, StorageError

_SYSTEM_FOLDERS = {"@eadir", "#recycle", "#snapshot", "$recycle.bin", "__macosx", "system volume information"}

# Files with any other extension, or none, are opened, and their bytes decide.
_SKIPPED_EXTENSIONS = {
    "video": "3gp avi flv lrv m2ts m4v mkv mov mp4 mpeg mpg mts webm wmv",
    "camera_raw": "arw cr2 cr3 crw dng nef nrw orf pef raf raw rw2 srw",
    "sidecar": "aae db dop ini json pp3 thm txt xml xmp",
    "gallery": "codes readability rows training vectors",
    "other_file": "7z crdownload docx gz ico log m4a md npy onnx parquet part pptx psd rar svg tmp toml xlsx yaml yml",
}
_SKIPPED = {
    **{
        ext: "other_file"
        for ext, kind in mimetypes.MimeTypes().types_map[True].items()
        if not kind.startswith(("image/", "application/octet-stream"))
    },
    **{f".{ext}": reason for reason, extensions in _SKIPPED_EXTENSIONS.items() for ext in extensions.split()},
}

_PROBED, _PROBED_BYTES = 50, 64 << 20
_PARALLEL_LOOKS = 16

logger = logging.getLogger(__name__)


class Source:
    def __init__(self, uri: str, gallery: str | None = None) -> None:
        self.objects = open_objects(uri)
        self.prefix = self.objects.uri.rstrip("/") + "/"
        self._gallery = (open_objects(gallery).uri + "/",) if gallery else ()
        if self.prefix.startswith(self._gallery):
            raise InputError(f"{uri} is inside the gallery. Give --gallery a place of its own.")

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.objects, Folder)

    @property
    def is_unseen(self) -> bool:
        """Whether this machine has no such folder, or only the empty one that a disk is mounted on elsewhere."""
        root = self.objects.local_path("")
        return root is not None and not (root.is_dir() and any(root.iterdir()))

    def check(self, may_be_empty: bool = False) -> None:
        """Fail early if there is nothing to list."""
        if isinstance(self.objects, Folder):
            if not self.objects.root.is_dir():
                problem = "is a file" if self.objects.root.exists() else "does not exist"
                raise InputError(f"{self.objects.uri} {problem}. Give a folder of photos or s3://bucket/prefix.")
        elif next(self.objects.entries(), None) is None and not may_be_empty:
            raise InputError(f"There is nothing under {self.prefix}. Check the prefix.")

    def check_readable(self) -> None:
        """Credentials that may list but not read would otherwise mark every photo as failed."""
        denial = None
        for entry in itertools.islice((each for each in self.photos(Counter()) if each.size < _PROBED_BYTES), _PROBED):
            try:
                self.objects.get(entry.key)
                return
            except DeniedError as error:
                denial = error
            except StorageError:
                return
        if denial:
            raise CredentialsError(f"{denial}\nNo photo that was tried can be read. Check the permissions.")

    def photos(self, skipped: Counter[str]) -> Iterator[Entry]:
        """List the files that may be photos, and count the others by reason."""
        objects = self.objects
        for entry in _walk(objects.uri, "", (), skipped) if isinstance(objects, Folder) else objects.entries():
            if reason := self._reason_to_skip(entry.key):
                skipped[reason] += 1
            else:
                yield entry

    def may_hold(self, photo: str) -> bool:
        """Whether a listing would take this path or URI for a photo, if it existed."""
        within = (
            photo.startswith(self.prefix)
            and photo.encode(errors="replace").decode() == photo
            and not photo.endswith("/")
        )
        return within and not self._reason_to_skip(photo.removeprefix(self.prefix))

    def look_up(self, photos: Sequence[str]) -> Iterator[Entry]:
        """Like `photos`, for only those of these that exist."""
        return filter(None, self._stats(photos))

    def absent(self, photos: Sequence[str]) -> list[str]:
        """Those that the source says it has not got."""
        entries = self._stats(photos)
        self.check(may_be_empty=True)
        return [photo for photo, entry in zip(photos, entries, strict=True) if entry is None]

    def read(self, photo: str) -> bytes:
        return self.objects.get(photo.removeprefix(self.prefix))

    def _stats(self, photos: Sequence[str]) -> list[Entry | None]:
        def stat(photo: str) -> Entry | None:
            key = photo.removeprefix(self.prefix)
            try:
                return self.objects.stat(key)
            except DeniedError:
                return Entry(key, 0, "denied")  # so it fails alone when it is read, and does not count as gone

        if not self.is_remote:
            return list(map(stat, photos))
        with ThreadPoolExecutor(_PARALLEL_LOOKS) as threads:
            return list(threads.map(stat, photos))

    def _reason_to_skip(self, key: str) -> str | None:
        if (self.prefix + key).startswith(self._gallery):
            return "gallery"
        if any(map(_is_hidden, key.split("/"))):
            return "hidden"
        if not self.is_remote and "" in key.split("/"):  # as a path, it would lead out of the source
            return "other_file"
        return _SKIPPED.get(os.path.splitext(key)[1].lower())


def spellings(typed: str) -> tuple[str, ...]:
    """How a gallery may hold a path, or the start of one: an import keeps it as it is, and an ingest resolves it."""
    if not typed or "://" in typed:
        return (typed,) if typed else ()
    path = os.path.expanduser(typed)
    full = (os.path.abspath(path), os.path.realpath(path))
    return tuple(dict.fromkeys([typed, *(os.path.join(each, "") if typed.endswith("/") else each for each in full)]))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def _walk(real: str, prefix: str, ancestors: tuple[str, ...], skipped: Counter[str]) -> Iterator[Entry]:
    """Follow links, except those that lead back to a folder above. `real` is the folder's path without links."""
    if real in ancestors:
        return
    try:
        with os.scandir(real) as items:
            for item in items:
                if item.is_file():
                    try:
                        yield entry_of(prefix + item.name, item.stat())
                    except FileNotFoundError:
                        continue  # deleted since the folder was read
                elif not item.is_dir():
                    skipped["other_file"] += 1  # a broken link, a pipe or a device
                elif _is_hidden(item.name):
                    skipped["hidden"] += 1
                else:
                    folder = os.path.realpath(item) if item.is_symlink() else item.path
                    yield from _walk(folder, f"{prefix}{item.name}/", (*ancestors, real), skipped)
    except OSError as error:
        if not prefix:
            raise InputError(f"Cannot list {real}: {error.strerror}.") from None
        logger.warning("Cannot list %s: %s.", real, error.strerror)
        skipped["unreadable_folder"] += 1
