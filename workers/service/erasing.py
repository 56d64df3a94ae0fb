"""An erasure's receipt, and finding what `--like` means."""

import numpy as np

from index.gallery.erasure import Erased
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.tables.parquet import kept, nulls, vectors_of
from schemas.arrays import Floats
from schemas.errors import NotFoundError
from schemas.results import Hit, Receipt

_ASKED = 32  # of the erased faces, to find the person's other appearances


def require_found(erased: Erased, what: str) -> None:
    if not erased.records:
        raise NotFoundError(f"The gallery has no {what}, so nothing was erased.")


def receipt_for(erased: Erased, searcher: Searcher | None, fpir: float) -> Receipt:
    """`searcher` is of a snapshot after the erasure."""
    likely: list[Hit] = []
    if searcher and len(vectors := erased.vectors(searcher.snapshot.recipe.dimension)):
        asked = vectors[:: -(-len(vectors) // _ASKED)]
        likely = searcher.matches(asked, fpir / len(asked))
    return Receipt(
        faces_erased=len(erased.faces),
        face_ids=sorted(face["face_id"] for face in erased.faces),
        identities=sorted({face["identity"] for face in erased.faces} - {None}),
        source_photos=sorted({record.photo for record in erased.records if not record.deleted}),
        photos_still_listed=sorted(erased.still_listed),
        likely_appearances=likely,
    )


def lookalikes(searcher: Searcher, vector: Floats, fpir: float) -> list[Hit]:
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
