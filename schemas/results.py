"""What commands and flows return. These shapes are the public interface."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from schemas.options import Quality, Rejection


class Copy(BaseModel):
    """The same face in a re-saved or resized copy of the photo."""

    face_id: str
    photo: str
    box: list[int] | None


class Hit(BaseModel):
    face_id: str
    photo: str
    identity: str | None
    box: list[int] | None
    score: float
    match: bool
    copies: list[Copy] | None = None


class Threshold(BaseModel):
    threshold: float
    threshold_basis: str
    threshold_extrapolated: bool


class FaceResult(Threshold):
    box: list[int] | None = None
    quality: float | None = None
    rejected: Rejection | None = None
    hits: list[Hit]


class QueryResult(BaseModel):
    query: str
    faces: list[FaceResult]
    error: str | None = None


_HIT = {"face_id": "1f2c" * 8, "photo": "/photos/ana/1.jpg", "identity": "ana", "box": [78, 70, 170, 190]}
_FACE = {"threshold": 0.48, "threshold_basis": "labels", "threshold_extrapolated": False, "box": [80, 61, 171, 188]}
_EXAMPLE: Any = {"query": "visitor.jpg", "faces": [{**_FACE, "hits": [{**_HIT, "score": 0.74, "match": True}]}]}


class SearchResults(BaseModel):
    model_config = ConfigDict(json_schema_extra={"examples": [{"results": [_EXAMPLE]}]})

    results: list[QueryResult]


class Comparison(Threshold):
    score: float
    match: bool


class IngestSummary(BaseModel):
    photos_seen: int = 0
    photos_processed: int = 0  # those that failed included
    photos_embedded: int = 0  # the others failed to be read, or were copies
    photos_unchanged: int = 0
    photos_deleted: int = 0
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
    labels_unmatched: int = 0
    seconds: float = 0


class ImportSummary(BaseModel):
    faces_accepted: int = 0
    faces_already_present: int = 0
    faces_relabelled: int = 0
    faces_erased_before: int = 0
    seconds: float = 0


class ExportSummary(BaseModel):
    file: str
    rows: int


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
    seconds: float


class LabelSummary(BaseModel):
    identity: str | None
    faces_labelled: int


class Receipt(BaseModel):
    faces_erased: int
    face_ids: list[str]
    identities: list[str]  # that those faces had
    purged: bool = False  # an erasure leaves its bytes to cleanup
    source_photos: list[str]  # facedex never changes these
    photos_still_listed: list[str]  # their paths stay in the gallery, for other people's faces
    likely_appearances: list[Hit]  # faces that match the erased ones and were not erased


class Misfit(BaseModel):
    """A face that is unlike the others of its identity."""

    face_id: str
    photo: str
    identity: str
    score: float
    suggested: str | None = None


class SamePerson(BaseModel):
    identities: tuple[str, str]
    score: float


class CleanupSummary(BaseModel):
    dry_run: bool = False
    faces_examined: int = 0
    all_examined: bool = True
    duplicates_folded: int = 0
    deleted_photos_expired: int = 0
    identities_removed: int = 0
    files_merged: int = 0
    files_rewritten: int = 0
    shards_rewritten: int = 0
    files_deleted: int = 0
    files_kept: int = 0  # replaced, and within the grace time or held by a job or reader
    jobs_revoked: int = 0
    erasures_purged: bool = True
    misfit_faces: list[Misfit] = []
    same_person: list[SamePerson] = []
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
    lists: int
    code_bytes: int
    shards: int
    nodes: int
    node_memory_bytes: int
    node_cores: int
    ram_bytes: int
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
    recall: float | None
    true_match_rate: float | None  # the share of searches for an enrolled person that should match
    failures: dict[str, int]
    rejections: dict[str, int]
    erasures_purged: bool


class DemoAnswer(BaseModel):
    photo: str
    expected: str
    found: str | None = None
    score: float = 0
    match: bool = False


class DemoSummary(BaseModel):
    ingest: IngestSummary
    reindex: ReindexSummary
    answers: list[DemoAnswer]
    held_out: int
    correct: int
    seconds: float


class HardCase(BaseModel):
    probes: int
    right: float  # the share accepted, or ranked first


class PairScores(BaseModel):
    accuracy: float
    accuracy_deviation: float  # between folds
    threshold: float
    tar_at_far: dict[str, float]
    pairs: int
    photos_missed: int
    hard_cases: dict[str, HardCase]


class IdentifyScores(BaseModel):
    rank1: float
    rank_k: dict[str, float]
    tpir_at_fpir: dict[str, float]
    people: int
    probes: int
    distractors: int
    synthetic_distractors: int
    distractors_dropped: int
    photos_missed: int
    hard_cases: dict[str, HardCase]
