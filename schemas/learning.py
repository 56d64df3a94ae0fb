"""What `train` takes, and what it and `evaluate` report."""

from pydantic import BaseModel, Field

from schemas.options import Architecture, Loss, Quality, Tune


class TrainOptions(BaseModel, frozen=True):
    """What is None depends on the way of training, or on the loss."""

    tune: Tune | None = None
    arch: Architecture | None = None
    loss: Loss | None = None
    scale: float | None = Field(None, gt=0)
    margin: float | None = Field(None, ge=0)
    epochs: int | None = Field(None, ge=1)
    hard_epochs: int = Field(0, ge=0)
    batch: int | None = Field(None, ge=4)
    rate: float | None = Field(None, gt=0)
    validation: float = Field(0.25, gt=0, lt=1)
    quality: Quality = Quality.STANDARD
    seed: int = Field(0, ge=0)


class Scores(BaseModel):
    accuracy: float  # 1:1, at the best threshold
    tar: float  # true accepts where one pair of strangers in 1,000 is accepted
    rank1: float  # 1:N


class TrainSummary(BaseModel):
    better: bool
    tuned: Tune | None = None  # None for a new network
    pack: str | None
    before: Scores
    after: Scores
    people_trained: int
    faces_trained: int
    people_validated: int  # those with a single face, who only distract, included
    photos_unusable: int
    labels_dropped: list[str]
    losses: list[float]
    seconds: float


class HardCase(BaseModel):
    probes: int
    right: float  # the share accepted, or ranked first
    strangers_matched: float | None = None  # 1:N: the share that match someone else, where 1% of strangers may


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
