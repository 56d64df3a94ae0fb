"""Where photos come from: a folder or an S3 prefix."""

import errno
import itertools
import logging
import mimetypes
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from index.objects.folder import Folder, entry_of
from index.objects.interface import Entry
from index.objects.opening import open_objects
from schemas.errors import CredentialsError, DeniedError, FacedexError, InputError, MissingBucketError, StorageError

_SYSTEM_FOLDERS = {"@eadir", "#recycle", "#snapshot", "$recycle.bin", "__macosx", "system volume information"}

# Files with any other extension, or none, are opened, and their bytes decide.
_SKIPPED_EXTENSIONS = {
    "video": "3gp avi flv lrv m2ts m4v mkv mov mp4 mpeg mpg mts webm wmv",
    "camera_raw": "arw cr2 cr3 crw dng nef nrw orf pef raf raw rw2 srw",
    "sidecar": "aae db dop ini json pp3 thm txt xml xmp",
    "gallery": "codes readability rows terms training vectors",
    "other_file": "7z crdownload docx gz ico log m4a md npy onnx parquet part pptx psd rar svg tmp toml xlsx yaml yml",
}
# The reason for skipping each extension: the known types that are not images, then the extensions above.
_SKIPPED = {
    **{
        ext: "other_file"
        for ext, kind in mimetypes.MimeTypes().types_map[True].items()
        if not kind.startswith(("image/", "application/octet-stream"))
    },
    **{f".{ext}": reason for reason, extensions in _SKIPPED_EXTENSIONS.items() for ext in extensions.split()},
}

_PROBED = 50  # photos that `check_readable` tries at most
_PROBED_BYTES = 64 << 20  # it tries only photos smaller than this
_PARALLEL_LOOKS = 16

logger = logging.getLogger(__name__)


class Source:
    """A folder or S3 prefix of photos. A photo's name is `prefix` followed by its key within the source."""

    def __init__(self, uri: str, gallery: str | None = None, may_be_gone: bool = False) -> None:
        """With `may_be_gone`, a folder or bucket that no longer exists counts as empty."""
        self.may_be_gone = may_be_gone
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
        """Whether the source is a folder that this machine lacks, or has only as an empty mount point."""
        root = self.objects.local_path("")
        return root is not None and not (root.is_dir() and any(root.iterdir()))

    def check(self, may_be_empty: bool = False) -> None:
        """Fail early if there is nothing to list."""
        if self.may_be_gone and may_be_empty:
            return
        if isinstance(self.objects, Folder):
            if not self.objects.root.is_dir():
                problem = "is a file" if self.objects.root.exists() else "does not exist"
                raise InputError(f"{self.objects.uri} {problem}. Give a folder of photos or s3://bucket/prefix.")
        elif next(self.objects.entries(), None) is None and not may_be_empty:
            raise InputError(f"There is nothing under {self.prefix}. Check the prefix.")

    def check_readable(self) -> None:
        """Fail early if the credentials may list but not read, which would otherwise mark every photo as failed."""
        denial = None
        small_photos = (entry for entry in self.photos(Counter()) if entry.size < _PROBED_BYTES)
        for entry in itertools.islice(small_photos, _PROBED):
            try:
                self.objects.get(entry.key)
                return
            except DeniedError as error:
                denial = error
            except StorageError:
                return
        if denial:
            raise CredentialsError(f"{denial}\nNo photo that was tried can be read. Check the permissions.")

    def photos(self, skipped: Counter[str], unlisted: list[str] | None = None) -> Iterator[Entry]:
        """List the files that may be photos, and count the others by reason.

        `unlisted` receives the paths that could not be looked into. Whatever lies under those is unknown, not gone.
        """
        for entry in self._entries(skipped, [] if unlisted is None else unlisted):
            if reason := self._reason_to_skip(entry.key):
                skipped[reason] += 1
            else:
                yield entry

    def files(self) -> Iterator[Entry]:
        """List every file, photo or not."""
        return self._entries(Counter(), [])

    def is_empty(self) -> bool:
        return next(self.photos(Counter()), None) is None

    def _entries(self, skipped: Counter[str], unlisted: list[str]) -> Iterator[Entry]:
        if self.is_remote:
            try:
                yield from self.objects.entries()
            except MissingBucketError:
                if not self.may_be_gone:
                    raise
        elif os.path.exists(self.objects.uri) or not self.may_be_gone:
            yield from _Walk(self.prefix, skipped, unlisted).of(self.objects.uri, "", ())

    def may_hold(self, photo: str) -> bool:
        """Whether a listing would take this path or URI for a photo, if it existed."""
        return not self.reason_to_ignore(photo)

    def reason_to_ignore(self, photo: str) -> str | None:
        if not photo.startswith(self.prefix):
            return "outside_source"
        if photo.endswith("/") or photo.encode(errors="replace").decode() != photo:
            return "other_file"
        return self._reason_to_skip(photo.removeprefix(self.prefix))

    def look_up(self, photos: Sequence[str]) -> Iterator[Entry]:
        """The entries of the given photos, without a listing. Photos that do not exist are left out."""
        return filter(None, self._stats(photos))

    def absent(self, photos: Sequence[str]) -> list[str]:
        """The given photos that the source says do not exist."""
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


def reason_to_ignore(photo: str) -> str | None:
    """Why no source would take this path or URI for a photo, or None if one might."""
    name = photo.rpartition("/")[2]
    if not photo.startswith(("/", "s3://")):
        return "outside_source"
    if not name:
        return "other_file"
    return "hidden" if _is_hidden(name) else _SKIPPED.get(os.path.splitext(name)[1].lower())


def has_moved(old: str, new: str) -> bool:
    """Whether a photo has moved, given two paths or URIs of the same bytes.

    It has if `old` is surely gone, or is now only a link to `new`.
    """
    if not old.startswith("s3://") and os.path.realpath(old) == new:
        return True
    folder, _, name = old.rpartition("/")
    try:
        return open_objects(folder or "/").stat(name) is None
    except FacedexError:
        return False


def spellings(typed: str) -> tuple[str, ...]:
    """The forms in which a gallery may hold a path or a prefix: as typed by an import, or resolved by an ingest."""
    if not typed:
        return ()
    if "://" in typed:
        return (typed,)
    path = os.path.expanduser(typed)
    resolved = [os.path.abspath(path), os.path.realpath(path)]
    if typed.endswith("/"):
        resolved = [os.path.join(form, "") for form in resolved]  # puts the trailing slash back
    return tuple(dict.fromkeys([typed, *resolved]))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


@dataclass(frozen=True)
class _Walk:
    """A recursive listing of a folder. It follows symbolic links, except links that lead back to a folder above."""

    top: str
    skipped: Counter[str]
    unlisted: list[str]

    def of(self, real: str, prefix: str, ancestors: tuple[str, ...]) -> Iterator[Entry]:
        """The files under a folder. `real` is its path without links, and `prefix` its path within the source."""
        if real in ancestors:
            return
        try:
            with os.scandir(real) as items:
                for item in items:
                    yield from self._item(item, prefix + item.name, (*ancestors, real))
        except OSError as error:
            if not prefix:
                raise InputError(f"Cannot list {real}: {error.strerror}.") from None
            self._note(prefix.removesuffix("/"), error)

    def _item(self, item: os.DirEntry[str], key: str, ancestors: tuple[str, ...]) -> Iterable[Entry]:
        try:
            if item.is_file():
                return [entry_of(key, item.stat())]
            if not item.is_dir():
                self.skipped["other_file"] += 1  # a broken link, a pipe or a device
            elif _is_hidden(item.name):
                self.skipped["hidden"] += 1
            else:
                return self.of(os.path.realpath(item) if item.is_symlink() else item.path, f"{key}/", ancestors)
        except FileNotFoundError:
            pass  # deleted since the folder was read
        except OSError as error:
            if error.errno == errno.ELOOP:
                self.skipped["other_file"] += 1  # a link to itself
            else:
                self._note(key, error)
        return ()

    def _note(self, key: str, error: OSError) -> None:
        """Record a path that could not be listed."""
        logger.warning("Cannot list %s: %s.", self.top + key, error.strerror)
        self.skipped["unreadable_folder"] += 1
        self.unlisted.append((self.top + key).encode(errors="backslashreplace").decode())
