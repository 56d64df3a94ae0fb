"""What the commit log stores. Commits are kept for ever, so nothing here may name a photo or a person."""

import time
import uuid
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, field_validator, model_validator

from schemas.options import Quality

FORMAT = 2
ALL_SERIALS = range(1 << 62)
FULL_FILE = 32 << 20  # bytes; a table file of this size is seldom rewritten

TableName = Literal[
    "photos", "faces", "deleted_photos", "deleted_faces", "markers", "aliases", "links", "dead",
    "members", "rosters", "merges", "leads", "uploads", "metadata",
]  # fmt: skip


class Record(BaseModel):
    """The base of the stored records, which are immutable."""

    model_config = ConfigDict(frozen=True)


class Blob(Record):
    """An immutable file of the gallery."""

    name: str
    size: int
    sha256: str


class TableFile(Blob):
    """A Parquet file, sorted by key. A row's serial is `base` plus its `serial` column."""

    table: TableName
    rows: int
    buckets: tuple[int, int]  # the top 16 bits of its first and last key
    offsets: tuple[int, int]  # lowest and highest value of its `serial` column
    base: int = 0

    @property
    def serials(self) -> range:
        return range(self.base + self.offsets[0], self.base + self.offsets[1] + 1)


class Manifest(Record):
    """A stored list of some files of one table, and the bounds of their keys and serials."""

    sha256: str
    table: TableName
    files: int
    rows: int
    buckets: tuple[int, int]
    span: tuple[int, int]

    @property
    def serials(self) -> range:
        return range(*self.span)


class Model(Record):
    """The pack that made a gallery's vectors."""

    name: str
    location: str  # what --model takes
    layout: str
    fingerprint: str
    strangers: tuple[float, float] | None = None  # mean and deviation of strangers' atanh(score), if the pack says


class Recipe(Record):
    """How a gallery's photos are turned into faces."""

    model: Model | None = None  # None when all vectors were imported without one
    dimension: int
    quality: Quality = Quality.STANDARD
    min_face: int | None = None


class Training(Record):
    """The projection, lists and codebooks that a release's shards share."""

    file: Blob
    lists: int
    faces: int  # the gallery's size when this was trained
    imbalance: float  # of the lists, on the training sample


class Shard(Record):
    """One part of a release: its faces' rows, their vectors and templates, and the templates' IVF-PQ codes."""

    faces: int
    slot: int = 0  # the shards of one slot are built and searched on one node
    rows: Blob
    vectors: Blob
    codes: Blob | None = None  # None in a gallery small enough for exact search
    terms: Blob | None = None  # None there too, and in format 1
    keys: Blob | None = None  # likewise
    outliers: Blob | None = None  # the rows of the faces that codes serve badly, if there are any
    imbalance: float = 1  # how many times more codes a search scans than if all lists were equal
    templates: int = 0  # lone faces included; 0 where there are no codes, and in format 1
    ungrouped: int = 0  # faces that grouping had not reached when this was written

    @property
    def memory(self) -> int:
        """The bytes that every search scans, and that therefore have to stay in memory."""
        return self.codes.size if self.codes else 2 * self.vectors.size

    @property
    def blobs(self) -> list[Blob]:
        return [blob for blob in (self.rows, self.vectors, self.codes, self.terms, self.keys, self.outliers) if blob]


class Tuning(Record):
    """Search settings, and the agreement with exact search measured at them. Format 1 has only the first four."""

    probes: int  # IVF lists that a search scans
    candidates: int
    recall: float  # of the best hit
    faces: int  # the release's size when this was measured
    match_recall: float | None = None  # of all matches
    near: float = 1  # a template with this score may have a matching face, so all its faces are scored
    clear: float = 1  # a template with this score is the probe's person
    first_probes: int = 0  # lists after which a search with a clear match ends; at 0, none ends early


class Release(Record):
    """An index of every face whose serial is below `covers`. Later faces are the tail."""

    covers: int
    shards: tuple[Shard, ...]
    training: Training | None = None
    tuning: Tuning | None = None
    shard_size: int | None = None  # if the user asked for a size; it applies until the next full build

    @field_validator("shards")
    @classmethod
    def _with_slots(cls, shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        """Format 1 has no slots."""
        if len({shard.slot for shard in shards}) == len(shards):
            return shards
        return tuple(shard.model_copy(update={"slot": slot}) for slot, shard in enumerate(shards))

    @property
    def faces(self) -> int:
        return sum(shard.faces for shard in self.shards)

    @property
    def kind(self) -> str:
        return "ivf-pq" if self.training else "exact"

    @property
    def blobs(self) -> list[Blob]:
        blobs = [blob for shard in self.shards for blob in shard.blobs]
        if self.training:
            blobs.append(self.training.file)
        return blobs


class Bulk(Record):
    """The middle of the scores between different people, which a few people are enough to show."""

    centre: float  # of atanh(score)
    spread: float
    people: int  # among the faces that were measured


class GalleryTail(Record):
    """The tail of the scores between different people, as searches of the whole gallery show it."""

    centre: float
    location: float
    scale: float
    probes: int
    faces: int  # the gallery's size when this was measured


class Calibration(Record):
    """How scores between different people are distributed; see index/matching/thresholds.py."""

    basis: Literal["labels", "gallery", "pack"]
    centre: float
    location: float
    scale: float
    probes: int = 0  # faces that were drawn from the gallery to stand for strangers
    sample: int = 0  # faces that each probe was compared with
    faces: int = 0  # the gallery's size when this was measured
    labelled: int = 0  # how many of `faces` had an identity
    bulk: Bulk | None = None
    mate_scores: tuple[float, ...] = ()  # percentiles of labelled probes' best true score
    readability: Blob | None = None  # a schemas.readability.Readability; None in format 1
    knows_pack: bool = False  # whether `readability` includes the pack's poor regions
    erased: int = 0  # the last commit that had erased when this was measured
    whole: GalleryTail | None = None  # in a gallery far larger than the sample
    searched: int = 0  # the gallery's size when `whole` was last looked for


class Purge(Record):
    """No file that is live after commit `version` holds a row that had died by commit `covers`."""

    covers: int = 0
    version: int = 0
    time: float = 0


class Examined(Record):
    """How far cleanup has looked for duplicates and doubtful labels."""

    covers: int = 0  # every face whose serial is below this
    doubted: tuple[int, ...] = ()  # serials that the last review reported, which the next review looks at again


class Grouped(Record):
    """How far faces have been grouped into people."""

    covers: int = 0  # every face whose serial is below this
    edits: int = 0  # commits that decided who is who. Each must have read the one before


class Change(Record):
    """One atomic step from a snapshot to the next."""

    added: tuple[TableFile, ...] = ()
    removed: tuple[str, ...] = ()
    rewrites: bool = False  # the added files hold the rows of the removed ones, so no row is new and none has died
    serials: int = 0  # how many serials this change uses up
    counts: dict[str, int] = {}
    recipe: Recipe | None = None
    release: Release | None = None
    calibration: Calibration | None = None
    revoked: tuple[str, ...] = ()  # jobs that may no longer commit
    erases: bool = False
    purge: Purge | None = None
    swept: int = 0  # see Snapshot.swept
    examined: Examined | None = None
    grouped: Grouped | None = None


class Commit(Record):
    """One entry of the log. `id` is unique, so that a job can tell whether a stored commit is its own."""

    format: int = FORMAT
    id: str
    job: str
    time: float
    change: Change
    retired: tuple[str, ...] = ()  # files that are in the snapshot before this commit and not in the snapshot after

    @classmethod
    def new(cls, job: str, change: Change) -> Self:
        return cls(id=uuid.uuid4().hex, job=job, time=time.time(), change=change)

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        """Format 1 has no `rewrites`. There, exactly the changes that removed files were rewrites."""
        if fields.get("format") == 1 and fields["change"].get("removed"):
            return {**fields, "change": {**fields["change"], "rewrites": True}}
        return fields


class Lease(Record):
    """A running job's claim on the files of `version` and later, and on the files it writes."""

    version: int
    expires: float
    process: str = ""  # lets cleanup on the same machine see that the job was killed
    reader: bool = False  # a query worker, whose claim moves along with the log
