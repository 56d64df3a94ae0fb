"""What the HTTP API takes and gives beyond the commands' results, and its limits."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field

from schemas.options import Rejection
from schemas.results import MAX_COPIES, Copy
from schemas.settings import MAX_K

MAX_BODY = 128 << 20
MAX_ROWS = 10_000
MAX_HITS = 1_000_000  # rows times k
MAX_LISTED = 1000
MAX_PREFIXES = 32  # each costs a pass over all paths
NPY = "application/x-npy"


class VectorQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [{"vectors": [[0.6, 0.8, 0.0]], "k": 10}]})

    # Without FailFast, a long list of wrong values would give an error object for each.
    vectors: Annotated[list[Annotated[list[float], FailFast()]], FailFast()] = Field(min_length=1, max_length=MAX_ROWS)
    k: int | None = Field(None, ge=1, le=MAX_K)
    fpir: float | None = Field(None, gt=0, lt=1)


class PhotoQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    image: str = Field(description="The photo in Base64, bare or as a data URI.")


class Face(BaseModel):
    face_id: str
    photo: str
    identity: str | None
    page: int | None
    box: list[int] | None
    quality: float | None
    rejected: Rejection | None
    enrolled: datetime
    copy_of: str | None
    copies: list[Copy] | None  # the first MAX_COPIES
    copy_count: int

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        copies = row["copies"] or []
        return cls.model_validate({**row, "copies": copies[:MAX_COPIES] or None, "copy_count": len(copies)})


class FaceList(BaseModel):
    total: int
    faces: list[Face]


class Identity(FaceList):
    identity: str


class FailedPhoto(BaseModel):
    photo: str
    error: str


class FailedPhotos(BaseModel):
    total: int
    photos: list[FailedPhoto]


class Accepted(BaseModel):
    photos: int


class Health(BaseModel):
    status: str


class Problem(BaseModel):
    code: str = Field(examples=["too_many_requests"])
    message: str
    request_id: str


class ErrorBody(BaseModel):
    error: Problem
