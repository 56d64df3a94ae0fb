"""Enrolling one photo under a name, and verifying a probe against a name."""

from collections.abc import Sequence

import numpy as np

from index.gallery.metadata import metadata_of
from index.gallery.uploads import Upload, add_uploads
from index.matching.matcher import raised
from index.people.finding import require_identities
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.tables.job import Job
from index.tables.keys import content_hash
from schemas.arrays import Floats
from schemas.errors import InputError, PhotoError, RefusedError
from schemas.options import Refusal, Rejection
from schemas.results import Verification
from workers.vision.metadata import Metadata
from workers.vision.pipeline import Faces

_RIVAL_WIDTH = 0.7  # a second face this wide beside the first leaves in doubt who is meant
_COMPARED = 64  # faces of an identity


def upload_of(data: bytes, faces: Faces | PhotoError, identity: str, force: bool) -> Upload:
    """The photo's main face, ready to be enrolled. Raises RefusedError if it has none that is clear and good."""
    if isinstance(faces, PhotoError):
        raise RefusedError(Refusal.BAD_PHOTO, f"The photo cannot be read ({faces}).")
    if not len(faces):
        raise RefusedError(Refusal.NO_FACE, "No face was found in the photo.")
    widths = faces.boxes[:, 2] - faces.boxes[:, 0]
    is_sure = np.array([reason != Rejection.LOW_CONFIDENCE for reason in faces.rejected])
    if (is_sure & (widths >= _RIVAL_WIDTH * widths[0]))[1:].any():
        raise RefusedError(Refusal.NO_MAIN_FACE, "The photo has several faces of a similar size. Crop it to one.")
    if reason := faces.rejected[0]:
        raise RefusedError(Refusal.POOR_FACE, f"The face is too poor to enrol: {reason}. Take another photo.")
    return Upload(data, content_hash(data), Metadata(data).taken, faces.rows()[0], identity, force)


def enrol(job: Job, searcher: Searcher, uploads: Sequence[Upload], fpir: float) -> list[str | RefusedError]:
    """Commit, together, the uploads that match no other identity. Gives each one's face id or refusal."""
    vectors = np.stack([upload.face["embedding"] for upload in uploads])
    alike = vectors @ vectors.T >= searcher.matcher.needed(vectors, vectors, fpir, searcher.snapshot.faces)
    refusals: dict[int, RefusedError] = {}
    for place, (upload, found) in enumerate(
        zip(uploads, searcher.search(vectors, 5, fpir, per_identity=True), strict=True)
    ):
        names = [hit.identity or hit.person_name for hit in found.hits if hit.match]
        names += [
            uploads[earlier].identity
            for earlier in np.flatnonzero(alike[place, :place]).tolist()
            if earlier not in refusals
        ]
        others = [name for name in names if name not in (None, upload.identity)]
        is_repeat = any(hit.photo == upload.photo and hit.identity == upload.identity for hit in found.hits)
        if found.unreadable:
            refusals[place] = RefusedError(Refusal.POOR_FACE, "The face is too poor to match. Take another photo.")
        elif others and not (upload.force or is_repeat):
            message = f"The face matches {others[0]!r}. If it is someone else, add force=true."
            refusals[place] = RefusedError(Refusal.OTHER_IDENTITY, message)
    accepted = [upload for place, upload in enumerate(uploads) if place not in refusals]
    added = iter(add_uploads(job, accepted) if accepted else ())
    return [refusals.get(place) or next(added) for place in range(len(uploads))]


def verify(searcher: Searcher, probe: Floats, identity: str, fmr: float) -> Verification:
    """1:1 against an identity. The threshold rises with its faces, so that `fmr` holds for the identity as a whole."""
    found = searcher.nearest(probe[None], _COMPARED, Filter(identities=(identity,)))
    is_face = found.ranking.rows[0] >= 0
    scores, rows = found.ranking.scores[0, is_face].clip(-1, 1).astype(float).round(6), found.ranking.rows[0, is_face]
    if not len(rows):
        require_identities(searcher.view, [identity])
        raise InputError(f"Every face of {identity!r} is too poor to compare with. Enrol a better photo.")
    stated, penalty = searcher.matcher.threshold(fmr, len(rows)), searcher.matcher.readability.penalties(probe[None])
    needed = raised(stated.threshold, penalty + found.penalties[rows])
    best = (scores - needed).argmax()
    return Verification(
        **stated.model_dump() | {"threshold": needed[best]},
        score=scores[best],
        match=scores[best] >= needed[best],
        unreadable=np.isinf(penalty[0]),
        identity=identity,
        face_id=found.faces["face_id"][rows[best]].as_py(),
        metadata=metadata_of(searcher.view, [identity]).get(identity),
    )
