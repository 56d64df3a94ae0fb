"""What searches, comparisons and erasures return. These shapes are the public interface."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from schemas.options import Rejection

MAX_COPIES = 100  # that one hit lists


class Copy(BaseModel):
    """The same face in a re-saved or resized copy of the photo."""

    face_id: str
    photo: str
    box: list[int] | None


class Hit(BaseModel):
    face_id: str
    photo: str
    identity: str | None  # what a user said of this very face
    person_id: str | None = None
    person_name: str | None = None  # a guess, unless `identity` says the same
    box: list[int] | None
    score: float
    match: bool
    copies: list[Copy] | None = None  # the first MAX_COPIES
    copy_count: int = 0
    metadata: dict[str, Any] | None = None  # of its identity or its person, when there is one hit for each person


class Threshold(BaseModel):
    threshold: float
    threshold_basis: str
    threshold_extrapolated: bool


class FaceResult(Threshold):
    box: list[int] | None = None
    quality: float | None = None
    rejected: Rejection | None = None
    unreadable: bool = False  # too poor to match anything but a copy of itself
    page: int | None = None  # from 1, if the face is past the first page or frame of its file
    hits: list[Hit]
    more_matches: bool = False  # k cut the matches short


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
    unreadable: bool = False  # one of the faces is too poor to match anything but a copy of itself


class Verification(Comparison):
    identity: str
    face_id: str  # of the identity's face that came closest to matching
    metadata: dict[str, Any] | None


class Enrolment(BaseModel):
    face_id: str
    photo: str
    person_id: str | None
    identity: str


class Appearance(BaseModel):
    face_id: str
    photo: str
    identity: str | None


class Receipt(BaseModel):
    may_remain: int = 0  # the length of `likely_appearances`
    next_command: str | None = None  # that erases those, or that carries out a preview
    preview: bool = False  # nothing was erased, and the fields below say what would be
    would_erase: list[Appearance] = []
    faces_erased: int
    face_ids: list[str]
    faces_not_found: list[str] = []  # ids that were asked for, beside others that were erased
    identities: list[str]  # that those faces had
    purged: bool = False  # an erasure leaves its bytes to cleanup
    source_photos: list[str]  # facedex never changes these
    photos_still_listed: list[str]  # their paths stay in the gallery, for other people's faces
    likely_appearances: list[Hit]  # faces that were not erased, and match the erased ones or are grouped with them
