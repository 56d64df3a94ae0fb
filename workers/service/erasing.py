"""Erasing: what a user's request means, its audit row and its receipt."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np

from index.gallery import erasure
from index.gallery.audit import audit_command
from index.gallery.erasure import Erased, Target
from index.objects.interface import Objects
from index.objects.opening import open_gallery
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.sources.labels import identity_name
from index.tables.job import Job
from index.tables.parquet import kept, nulls, vectors_of
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import FacedexError, NotFoundError
from schemas.results import Hit, Receipt
from schemas.settings import Settings
from workers.service.searching import Audit, names_of, stored_spellings
from workers.service.session import Session

_MOST_PROBES = 32  # of the erased faces, that are searched to find the person's other appearances

logger = logging.getLogger(__name__)


def target_of(identity: str | None, photo: str | None, faces: Sequence[str], confirmed: bool) -> Target:
    """From a name, a path or face ids as a user gives them."""
    name = identity_name(identity or "")
    return Target([name] if name else [], stored_spellings(photo or ""), faces, confirmed)


def erase(
    objects: Objects,
    target: Target,
    fpir: float,
    audit: Audit,
    searcher_after: Callable[[], AbstractContextManager[Searcher]],
) -> Receipt:
    """`searcher_after` opens a snapshot that has the erasure, in which the person's other faces are looked for."""
    with Job(objects) as job:
        erased = erasure.erase(job, target)
    if not erased.records:
        raise NotFoundError(f"The gallery has no {_described(target)}, so nothing was erased.")
    ids = sorted(face["face_id"] for face in erased.faces)
    audit(ids)
    likely: list[Hit] = []
    try:
        with searcher_after() as searcher:
            if searcher.snapshot.fingerprint == job.head.fingerprint:  # a new model may still be loading
                likely = _other_appearances(erased, searcher, fpir)
    except FacedexError as error:
        logger.warning("The erasure is done, but other appearances were not looked for. %s", error)
    return Receipt(
        faces_erased=len(ids),
        face_ids=ids,
        faces_not_found=sorted(set(target.faces) - set(ids)),
        identities=sorted({face["identity"] for face in erased.faces} - {None}),
        source_photos=sorted({record.photo for record in erased.records if not record.deleted}),
        photos_still_listed=sorted(erased.still_listed),
        likely_appearances=likely,
    )


def erase_here(session: Session, settings: Settings, target: Target) -> Receipt:
    """From this process, under the user's own name."""
    objects = open_gallery(settings)

    @contextmanager
    def searcher_after() -> Iterator[Searcher]:
        with session.searcher(View.latest(objects), settings) as searcher:
            yield searcher

    return erase(objects, target, settings.fpir, partial(audit_command, objects, "erase"), searcher_after)


def erase_like(session: Session, settings: Settings, photo: str | bytes, confirmed: bool) -> Receipt:
    """Erase every face that matches the photo's main face. Unless `confirmed`, the receipt only lists them."""
    from workers.service.probes import main_vector

    view, (name,) = View.latest(open_gallery(settings)), names_of([photo])
    vector = main_vector(name, *session.reader(view.snapshot.recipe, settings).read([photo]))
    with session.searcher(view, settings) as searcher:
        if math.isinf(searcher.matcher.readability.penalties(vector[None])[0]):
            logger.warning("The face in %s is too poor to match anything but its own copies. Use a better one.", name)
        hits = _lookalikes(searcher, vector, settings.fpir)
    if confirmed and hits:
        return erase_here(session, settings, Target(faces=[hit.face_id for hit in hits], confirmed=True))
    return Receipt(
        faces_erased=0, face_ids=[], identities=[], source_photos=[], photos_still_listed=[], likely_appearances=hits
    )


def _described(target: Target) -> str:
    if target.identities:
        return f"identity {target.identities[0]!r}"
    return f"photo {target.photos[0]}" if target.photos else "such face"


def _other_appearances(erased: Erased, searcher: Searcher, fpir: float) -> list[Hit]:
    vectors = erased.vectors(searcher.snapshot.recipe.dimension)
    if not len(vectors):
        return []
    probes = vectors[:: math.ceil(len(vectors) / _MOST_PROBES)]
    return searcher.matches(probes, fpir / len(probes))


def _lookalikes(searcher: Searcher, vector: Floats, fpir: float) -> list[Hit]:
    """Every face that matches, those of deleted photos included."""
    snapshot = searcher.snapshot
    hits = searcher.matches(vector[None], fpir, Filter(exhaustive=True))
    shown = ["face_id", "photo", "identity", "box"]
    for rows in searcher.view.scan("deleted_faces", [*shown, "embedding"]):
        rows = kept(rows, ~nulls(rows, "embedding"))
        vectors = vectors_of(rows, snapshot.recipe.dimension)
        scores = vectors @ vector
        found = np.flatnonzero(scores >= searcher.matcher.needed(vector[None], vectors, fpir, snapshot.faces)[0])
        for face, score in zip(rows.select(shown).take(found).to_pylist(), scores[found].tolist(), strict=True):
            hits.append(Hit(**face, score=round(score, 6), match=True))
    return hits
