"""What commands and flows return. These shapes are the public interface."""

from pydantic import BaseModel

from schemas.options import Quality, Rejection


class Hit(BaseModel):
    face_id: str
    photo: str
    identity: str | None
    box: list[int] | None
    score: float
    match: bool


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


class SearchResults(BaseModel):
    results: list[QueryResult]


class Comparison(Threshold):
    score: float
    match: bool


class IngestSummary(BaseModel):
    photos_seen: int = 0
    photos_processed: int = 0  # those that failed included
    photos_unchanged: int = 0
    photos_relabelled: int = 0
    photos_without_faces: int = 0
    photos_failed: int = 0
    faces_accepted: int = 0
    faces_rejected: int = 0
    failures: dict[str, int] = {}
    rejections: dict[str, int] = {}
    files_skipped: dict[str, int] = {}
    labels_unmatched: int = 0
    seconds: float = 0


class ImportSummary(BaseModel):
    faces_accepted: int = 0
    faces_already_present: int = 0
    faces_relabelled: int = 0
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
    faces: int
    identities: int
    unindexed_faces: int
    shards: int
    index: str
    recall: float | None
    true_match_rate: float | None  # the share of searches for an enrolled person that should match
    failures: dict[str, int]
    rejections: dict[str, int]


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
