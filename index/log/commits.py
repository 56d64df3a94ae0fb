"""The commit log: numbered objects that are created once and never rewritten."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from index.log.manifests import ManifestReader, sealed
from index.objects.interface import Objects
from schemas.errors import GalleryError, MissingObjectError, StorageError
from schemas.log import FORMAT, Change, Commit, Recipe
from schemas.snapshot import Snapshot

_CHECKPOINT = "log/checkpoint.json"
_CHECKPOINT_EVERY = 8
_WRITE_ATTEMPTS = 4
# A folder can only be listed whole. So in a long log there, the end is where so many numbers in a row are unused.
_LONG_LOG, _UNUSED = 2048, 64


class Log:
    """Reads snapshots by replaying commits from the checkpoint, and appends commits with put-if-absent."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects

    def latest(self) -> Snapshot | None:
        """The newest snapshot, or None where there is no gallery. Raises if the end of the log has a gap."""
        snapshot = self._read(_CHECKPOINT, Snapshot)
        checkpoint = snapshot.version if snapshot else 0
        checked_after = max(0, checkpoint - _CHECKPOINT_EVERY)
        # The listing comes before any read. A commit is written after all earlier commits, so those must exist too.
        listed = self._versions_after(checked_after)
        for version in range(checked_after + 1, checkpoint + 1):
            if version not in listed:
                self.commit(version)  # raises if the commit is lost
        if snapshot is None:
            recipe = self.commit(1).change.recipe if listed else None
            if recipe is None:
                return None
            snapshot = Snapshot(recipe=recipe)
        if snapshot.manifests:
            snapshot.reading_with(ManifestReader(self.objects))
        return snapshot.after(map(self.commit, range(checkpoint + 1, max(listed, default=0) + 1)))

    def require(self) -> Snapshot:
        """The newest snapshot. Raises where there is no gallery."""
        snapshot = self.latest()
        if snapshot is None:
            raise GalleryError(
                f"There is no gallery at {self.objects.uri}. "
                "Name one with --gallery, or make one with `facedex ingest PHOTOS`."
            )
        return snapshot

    def create(self, recipe: Recipe) -> Snapshot:
        """Start a gallery in an empty place. If another job gets there first, its recipe stands."""
        keys = (entry.key for entry in self.objects.entries())
        if not any(_is_foreign(key) for key in keys):
            self.append(Snapshot(recipe=recipe), Change(recipe=recipe), job="")
        snapshot = self.latest()
        if snapshot is None:
            raise GalleryError(
                f"{self.objects.uri} holds other files and is not a gallery. Give --gallery a new or empty place."
            )
        return snapshot

    def since(self, version: int) -> Iterator[Commit]:
        """The commits after `version`, in order, to the end of the log."""
        while commit := self._read(_key(version + 1), Commit):
            yield commit
            version += 1

    def commit(self, version: int) -> Commit:
        """Read the commit with this number. Raises if it is missing."""
        commit = self._read(_key(version), Commit)
        if commit is None:
            raise GalleryError(f"{self.objects.uri}/{_key(version)} is missing. Restore it from a backup.")
        return commit

    def append(self, snapshot: Snapshot, change: Change, job: str) -> Snapshot | None:
        """Commit on top of `snapshot` and return the new snapshot. None means that another commit took the number."""
        if self._versions_after(snapshot.version):
            self.commit(snapshot.version + 1)  # raises if that commit is lost: writing in its place would hide the gap
            return None
        before, commit = snapshot, Commit.new(job, change)
        snapshot = before.after([commit])
        retired = {*change.removed, *(blob.name for blob in before.derived)}
        retired -= {blob.name for blob in (*change.added, *snapshot.derived)}
        commit = commit.model_copy(update={"retired": tuple(sorted(retired))})
        if not self._lands(_key(snapshot.version), commit):
            return None
        # An erasure writes a checkpoint too. It reveals a loss of the newest commit, which would bring the faces back.
        if snapshot.version % _CHECKPOINT_EVERY == 0 or change.erases:
            # A checkpoint is only a short cut: if it is lost, or overwritten by an older one, readers replay more.
            with suppress(StorageError, GalleryError):
                snapshot = sealed(self.objects, snapshot)
            with suppress(StorageError):
                self.objects.put(_CHECKPOINT, snapshot.model_dump_json().encode())
        return snapshot

    def _versions_after(self, version: int) -> set[int]:
        if version >= _LONG_LOG and self.objects.local_path(""):
            stored, last = set(), version
            while (version := version + 1) <= last + _UNUSED:
                if self.objects.stat(_key(version)):
                    stored.add(last := version)
            return stored
        found = (re.fullmatch(r"log/(\d{12})\.json", key) for key in self.objects.keys_after(_key(version)))
        return {int(match[1]) for match in found if match}

    def _lands(self, key: str, commit: Commit) -> bool:
        """Try to create the commit, and say whether it won its number.

        After a refusal or a lost reply, only the stored commit's id says who won.
        """
        failure = StorageError(f"{self.objects.uri}/{key} can be neither written nor read.")
        for attempt in range(_WRITE_ATTEMPTS):
            try:
                if self.objects.create(key, commit.model_dump_json(exclude_none=True).encode()):
                    return True
            except StorageError as error:
                failure = error
            if stored := self._read(key, Commit):
                return stored.id == commit.id
            time.sleep(0.02 * 2**attempt)
        raise failure

    def _read[Stored: (Commit, Snapshot)](self, key: str, kind: type[Stored]) -> Stored | None:
        try:
            fields = json.loads(self.objects.get(key))
            if fields["format"] > FORMAT:
                raise GalleryError(
                    f"The gallery at {self.objects.uri} has format {fields['format']}, "
                    f"and this facedex reads up to {FORMAT}. Upgrade facedex."
                )
            return kind.model_validate(fields)
        except MissingObjectError:
            return None
        except ValueError, KeyError, TypeError:
            remedy = "Delete it; it is rebuilt" if key == _CHECKPOINT else "Restore it from a backup"
            raise GalleryError(f"{self.objects.uri}/{key} is damaged. {remedy}.") from None


def _key(version: int) -> str:
    return f"log/{version:012d}.json"


def _is_foreign(key: str) -> bool:
    """Whether a file is the user's, and not a file manager's hidden file or left by an interrupted first commit."""
    hidden = key.rpartition("/")[2].startswith(".")
    return not hidden and not key.startswith(_key(1))
