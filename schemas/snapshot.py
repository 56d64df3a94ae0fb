"""The gallery as the log's commits leave it. A checkpoint stores one, so it too may name no photo or person."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Self

from pydantic import ConfigDict, Field

from schemas.log import (
    ALL_SERIALS,
    FORMAT,
    Blob,
    Calibration,
    Commit,
    Examined,
    Grouped,
    Manifest,
    Purge,
    Recipe,
    Record,
    Release,
    TableFile,
    TableName,
)


class Snapshot(Record):
    """The gallery after commit number `version`. Its files are those `listed`, and those of its manifests."""

    model_config = ConfigDict(serialize_by_alias=True)
    _read_manifest: Callable[[Manifest], Iterable[TableFile]]

    format: int = FORMAT
    version: int = 0
    recipe: Recipe
    next_serial: int = 0
    listed: tuple[TableFile, ...] = Field((), alias="files")
    manifests: tuple[Manifest, ...] = ()
    dropped: frozenset[str] = frozenset()  # files that a manifest lists, and that have been removed since
    counts: dict[str, int] = Field(default_factory=dict)
    release: Release = Release(covers=0, shards=())
    calibration: Calibration | None = None
    erased: int = 0  # the last commit that erased
    purge: Purge = Purge()
    swept: int = 0  # whatever was erased by commits up to this number is gone from storage
    examined: Examined = Examined()
    grouped: Grouped = Grouped()

    def reading_with(self, read_manifest: Callable[[Manifest], Iterable[TableFile]]) -> Self:
        """Give this snapshot, and those that follow from it, the means to read their manifests."""
        self._read_manifest = read_manifest
        return self

    def after(self, commits: Iterable[Commit]) -> Self:
        """The snapshot that these commits lead to. No manifest is read, and `listed` is copied once."""
        files: dict[str, TableFile] | None = None
        later, counts, dropped = self, Counter(self.counts), set(self.dropped)
        for commit in commits:
            change, version = commit.change, later.version + 1
            if files is None:
                files = {file.name: file for file in self.listed}
            for name in change.removed:
                if not files.pop(name, None) and self.manifests:
                    dropped.add(name)
            files.update((file.name, file) for file in change.added)
            counts.update(change.counts)
            later = later.model_copy(
                update={
                    "format": commit.format,
                    "version": version,
                    "recipe": change.recipe or later.recipe,
                    "next_serial": later.next_serial + change.serials,
                    "release": change.release or later.release,
                    "calibration": change.calibration or later.calibration,
                    "erased": version if change.erases else later.erased,
                    "purge": change.purge or later.purge,
                    "swept": max(later.swept, change.swept),
                    "examined": change.examined or later.examined,
                    "grouped": change.grouped or later.grouped,
                }
            )
        if files is None:
            return self
        counted = {name: count for name, count in counts.items() if count}
        return later.model_copy(
            update={"listed": tuple(files.values()), "dropped": frozenset(dropped), "counts": counted}
        )

    @property
    def files(self) -> list[TableFile]:
        """Every table file. This reads all the manifests."""
        return self.files_where(lambda _: True)

    def files_where(self, wanted: Callable[[TableFile | Manifest], bool]) -> list[TableFile]:
        """The wanted files. Only the wanted manifests are read, so a manifest must be wanted if any of its files is."""
        sealed = (file for manifest in filter(wanted, self.manifests) for file in self.files_in(manifest))
        return [file for file in (*sealed, *self.listed) if wanted(file)]

    def files_in(self, manifest: Manifest) -> list[TableFile]:
        return [file for file in self._read_manifest(manifest) if file.name not in self.dropped]

    @property
    def derived(self) -> list[Blob]:
        """The files of the release and the calibration."""
        readability = self.calibration and self.calibration.readability
        return [*self.release.blobs, *([readability] if readability else [])]

    @property
    def blobs(self) -> list[Blob]:
        """Every file that the snapshot refers to, but for its manifests."""
        return [*self.files, *self.derived]

    @property
    def fingerprint(self) -> str | None:
        return self.recipe.model.fingerprint if self.recipe.model else None

    def table(self, name: TableName, serials: range = ALL_SERIALS) -> list[TableFile]:
        """The files of a table that may hold any of these serials."""
        return self.files_where(
            lambda each: each.table == name and each.serials.stop > serials.start and each.serials.start < serials.stop
        )

    def rows(self, name: TableName) -> int:
        """An upper bound on the rows of a table, for which no manifest is read."""
        parts: tuple[Manifest | TableFile, ...] = (*self.manifests, *self.listed)
        return sum(each.rows for each in parts if each.table == name)

    def counted(self, group: str) -> dict[str, int]:
        """One group of counts: `photos` by status, `failed` and `rejected` by reason, or `faces`."""
        return counts_in(self.counts, group)

    @property
    def faces(self) -> int:
        """How many live faces are searched: those with a vector that no other face stands for."""
        return self.counts.get("faces.accepted", 0)

    def rows_since(self, serial: int) -> int:
        """An upper bound on the faces from this serial on: all rows of the files that hold any such face."""
        return sum(file.rows for file in self.table("faces", ALL_SERIALS[serial:]))

    @property
    def tail(self) -> int:
        """An upper bound on the faces that the release lacks."""
        return self.rows_since(self.release.covers)

    @property
    def copies(self) -> int:
        """How many live faces are not searched because another face stands for them."""
        return self.counts.get("faces.copies", 0)

    @property
    def labelled(self) -> int:
        """How many of the searched faces have an identity."""
        return self.counts.get("faces.labelled", 0)


def counts_in(counts: Mapping[str, int], group: str) -> dict[str, int]:
    """The counts whose names are `group.member`, by member, in order of name."""
    members = {}
    for name, count in sorted(counts.items()):
        prefix, _, member = name.partition(".")
        if prefix == group:
            members[member] = count
    return members
