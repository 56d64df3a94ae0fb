"""What commands and flows report of their work and of a gallery. These shapes are the public interface."""

from datetime import datetime

from pydantic import BaseModel, Field

from schemas.options import Quality
from schemas.results import Threshold


class IngestSummary(BaseModel):
    photos_seen: int = 0
    photos_processed: int = 0  # those that failed included
    photos_embedded: int = 0  # the others failed to be read, or were copies
    photos_unchanged: int = 0
    photos_deleted: int = 0
    photos_moved: int = 0  # known bytes at a new path, whose old path is gone
    deletions_withheld: str | None = None  # why photos that the source lacks were kept
    photos_relabelled: int = 0
    photos_without_faces: int = 0
    photos_failed: int = 0
    faces_accepted: int = 0
    faces_rejected: int = 0
    faces_erased_before: int = 0
    failures: dict[str, int] = {}
    rejections: dict[str, int] = {}
    files_skipped: dict[str, int] = {}
    labels_unmatched: int = 0  # CSV rows that name no photo, or named regions where no face was found
    regions_unreadable: list[str] = []  # photos whose XMP or sidecar is damaged; each ingest tries them again
    faces_grouped: int = 0
    gpu_unused: str | None = None  # why actors that were given a GPU ran on the CPU
    seconds: float = 0


class ImportSummary(BaseModel):
    faces_accepted: int = 0
    faces_already_present: int = 0
    faces_relabelled: int = 0
    faces_grouped: int = 0
    faces_erased_before: int = 0
    seconds: float = 0


class ExportSummary(BaseModel):
    file: str
    rows: int
    all_grouped: bool | None = None  # with --person; if false, some of their faces may be missing


class ReindexSummary(BaseModel):
    faces: int
    shards: int
    shards_built: int
    shards_reused: int  # left whole by a build that was stopped
    retrained: bool
    index: str
    lists: int
    probes: int
    recall: float
    match_recall: float | None
    seconds: float


class GroupSummary(BaseModel):
    people: int
    faces_grouped: int
    seconds: float


class Person(BaseModel):
    person_id: str
    name: str | None
    faces: int
    photos: int
    face_id: str  # one of their faces


class People(BaseModel):
    total: int  # before any limit
    people: list[Person]
    all_grouped: bool  # false while some faces wait to be grouped
    next: str | None = None  # the cursor that leads on, if a limit cut the list short


class ListedPhoto(BaseModel):
    photo: str
    taken: datetime | None  # the camera's local time
    face_ids: list[str] = []  # of the people who were asked for
    labelled: bool = False  # a user has named all of those faces; otherwise they are guesses


class Photos(BaseModel):
    photos: list[ListedPhoto]
    undated: int = 0  # left out by `after` or `before`, since they have no date
    all_grouped: bool
    next: str | None = None


class LabelSummary(BaseModel):
    identity: str | None
    faces_labelled: int
    faces_taken_out: int | None = None  # of a person, by --not
    people: list[Person] = []  # that the faces are in now
    doubt: str | None = None  # if this merged people whose faces do not match, and how to undo that
    rule: str | None = None  # what a rename means for later ingests


class Rule(BaseModel):
    """A folder or a CSV row that says `label` means `identity`."""

    label: str | None  # None if the rule was made under format 1, which stored only the label's hash
    identity: str


class Rules(BaseModel):
    rules: list[Rule]


class Misfit(BaseModel):
    """A face that is unlike the others of its identity."""

    face_id: str
    photo: str
    identity: str
    score: float
    suggested: str | None = None


class SamePerson(BaseModel):
    identities: tuple[str, str]
    faces: tuple[str, str]  # one of each
    score: float


class LikelyMerge(BaseModel):
    """Two people who may be one. At least the second has no name."""

    people: tuple[Person, Person]
    faces: tuple[str, str]  # one of each
    photos: tuple[str, str]  # of those faces
    score: float


class CleanupSummary(BaseModel):
    dry_run: bool = False
    faces_grouped: int = 0
    faces_examined: int = 0
    duplicates_folded: int = 0
    deleted_photos_expired: int = 0
    identities_removed: int = 0
    people_left_unnamed: list[Person] = []  # faces that were only grouped with a removed identity, and so stay
    retention_withheld: str | None = None  # why unseen identities were not erased
    files_merged: int = 0
    files_rewritten: int = 0
    shards_rewritten: int = 0
    files_deleted: int = 0
    files_kept: int = 0  # replaced, and within the grace time or held by a job or reader
    jobs_revoked: int = 0
    erasures_purged: bool = True
    misfit_faces: list[Misfit] = []
    same_person: list[SamePerson] = []
    likely_merges: list[LikelyMerge] = []
    seconds: float = 0


class CheckSummary(BaseModel):
    ok: bool
    problems: list[str]
    commits: int
    files: int


class MigrateSummary(BaseModel):
    model: str
    faces_embedded: int
    seconds: float


class Addresses(BaseModel):
    query_worker: str | None = None
    prefect: str | None = None
    prefect_login: str | None = None
    ray: str | None = None
    watching: str | None = None


class Plan(BaseModel):
    """Sizes are arithmetic. Time and throughput are estimates for all nodes together."""

    faces: int
    dimension: int
    faces_a_template: float  # as in the gallery's index, or else four
    lists: int
    code_bytes: int
    shards: int
    nodes: int
    node_memory_bytes: int
    node_cores: int
    ram_bytes: int
    ram_bytes_ungrouped: int  # until the faces are grouped, or with one photo a person
    disk_bytes: int
    build_seconds: float
    queries_per_second: float


class Status(Threshold):
    gallery: str
    format: int
    commits: int
    model: str | None
    dimension: int
    quality: Quality
    photos: int
    photos_by_status: dict[str, int]
    deleted_photos: int  # still recoverable
    faces: int
    duplicate_faces: int  # of those, copies that another stands for
    identities: int
    identities_estimated: bool  # from a sample, in a gallery of millions of photos
    unindexed_faces: int
    shards: int
    index: str
    recall: float | None  # of the best hit, against exact search
    match_recall: float | None  # of all matches
    fpir: float  # the share of strangers that `threshold` lets match
    true_match_rate: float | None  # the share of searches for an enrolled person that should match
    failures: dict[str, int]
    rejections: dict[str, int]
    erasures_purged: bool
    vanished_sources: list[str] = Field(default_factory=list)  # a query worker, which need not see photos, gives none


class DemoAnswer(BaseModel):
    photo: str
    expected: str
    found: str | None = None
    score: float = 0
    match: bool = False


class DemoSummary(BaseModel):
    ingest: IngestSummary
    reindex: ReindexSummary
    people: int
    faces_labelled: int
    answers: list[DemoAnswer]
    held_out: int
    correct: int
    seconds: float
