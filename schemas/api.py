"""What the HTTP API takes and gives beyond the commands' results, and its limits."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field

from schemas.options import Rejection
from schemas.results import MAX_COPIES, Copy
from schemas.settings import MAX_K
from schemas.summaries import LikelyMerge, Misfit, SamePerson

MAX_BODY = 128 << 20
MAX_ROWS = 10_000
MAX_HITS = 1_000_000  # rows times k
MAX_LISTED = 1000
MAX_PREFIXES = 32
MAX_CHANGE = 128 << 10  # bytes of a PATCH
MAX_EVENT = 8 << 20
NPY = "application/x-npy"

Cursor = Annotated[str | None, Field(description="Send this as `cursor` for the next page. Null on the last.")]
Name = Annotated[str, Field(max_length=512)]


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
    next: Cursor


class Identity(FaceList):
    identity: str
    metadata: dict[str, Any] | None


class ListedIdentity(BaseModel):
    identity: str
    faces: int
    metadata: dict[str, Any] | None


class Identities(BaseModel):
    total: int
    identities: list[ListedIdentity]
    next: Cursor


class FailedPhoto(BaseModel):
    photo: str
    error: str


class FailedPhotos(BaseModel):
    total: int
    photos: list[FailedPhoto]
    next: Cursor


class IdentityChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name | None = Field(None, description="A name that exists merges the two.")
    metadata: dict[str, Any] | None = Field(None, description="Replaces all of it. Null removes it.")


class PersonChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name | None = Field(None, description="A name that exists merges the two. Null takes the name away.")
    not_faces: list[str] = Field([], max_length=MAX_LISTED, description="Faces that do not show this person.")


class FaceChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    identity: Name | None = Field(None, description="Null takes the label away.")
    not_person: Name | None = Field(None, description="The id or name of a person whom this face does not show.")


class PhotoFace(Face):
    person_id: str | None
    person_name: str | None


class PhotoDetails(BaseModel):
    photo: str
    taken: datetime | None
    error: str | None
    faces: list[PhotoFace]


class Findings(BaseModel):
    """One page of what waits to be settled. The three lists follow each other."""

    total: int
    same_person: list[SamePerson]
    misfit_faces: list[Misfit]
    likely_merges: list[LikelyMerge]
    next: Cursor


class JobRecord(BaseModel):
    """What one job's commits did."""

    time: datetime  # of the last
    photos: int  # more or, below 0, fewer
    faces: int
    did: list[Literal["erased", "grouped", "indexed", "calibrated", "tidied", "edited"]]


class Jobs(BaseModel):
    jobs: list[JobRecord]
    next: Cursor


class Caller(BaseModel):
    name: str
    admin: bool


class IgnoredPhoto(BaseModel):
    photo: str
    reason: str


class Accepted(BaseModel):
    photos: int
    ignored: list[IgnoredPhoto]


class Health(BaseModel):
    status: str


class Problem(BaseModel):
    code: str = Field(examples=["too_many_requests"])
    message: str
    request_id: str


class ErrorBody(BaseModel):
    error: Problem
