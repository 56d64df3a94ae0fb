"""Keeping a gallery's match threshold true to the faces that it holds."""

import numpy as np
import pyarrow as pa

from index.search.strangers import ENOUGH_PEOPLE, fit_strangers
from index.search.thresholds import cautious, score_at
from index.store.job import Job
from index.store.parquet import vectors_of
from index.store.sampling import sample_faces
from index.store.view import View
from schemas.arrays import Ints
from schemas.log import Calibration, Change, Snapshot

_SAMPLE = 20_000  # faces
_USUAL_RATE = 0.01
# Each identity costs a look-up, which is dearer in a gallery larger than the sample.
_MATE_IDENTITIES = (1000, 64)
_ENOUGH_MATES = 20


def recalibrate(job: Job, finished: bool) -> None:
    """Measure again if the gallery has changed by a tenth, or in mid-run if it has doubled."""
    if _drift(job.head) > (1.1 if finished else 2):
        calibration = calibrate(View(job.objects, job.head))
        job.publish(lambda _: Change(calibration=calibration))


def calibrate(view: View) -> Calibration:
    snapshot = view.snapshot
    chosen = fallback = cautious(snapshot.recipe.model)
    mate_scores: tuple[float, ...] = ()
    if snapshot.faces:
        rows = pa.concat_tables(sample_faces(view, _SAMPLE, ["identity", "embedding"]))
        safe = score_at(fallback, _USUAL_RATE, snapshot.faces)
        vectors = vectors_of(rows, snapshot.recipe.dimension)
        fitted = fit_strangers(vectors, _numbered(rows)) if len(rows) else None
        if fitted and fitted.probes >= ENOUGH_PEOPLE:
            chosen = fitted
        elif fitted and not snapshot.recipe.model and score_at(fitted, _USUAL_RATE, snapshot.faces) > safe:
            chosen = fitted  # vectors of an unknown model may all lie close together
        mate_scores = _mate_scores(view, rows["identity"].drop_null().unique().to_pylist())
    return chosen.model_copy(
        update={"faces": snapshot.faces, "labelled": snapshot.labelled, "mate_scores": mate_scores}
    )


def _drift(snapshot: Snapshot) -> float:
    last = snapshot.calibration
    pairs = ((last.faces, snapshot.faces), (last.labelled, snapshot.labelled)) if last else ((0, snapshot.faces),)
    return max((max(pair) + 0.1) / (min(pair) + 0.1) for pair in pairs)


def _numbered(rows: pa.Table) -> Ints:
    return np.asarray(rows["identity"].combine_chunks().dictionary_encode().indices.fill_null(-1), np.int64)


def _mate_scores(view: View, identities: list[str]) -> tuple[float, ...]:
    """Percentiles of the best score between one face of an identity and its others."""
    rows = view.of_identities(identities[: _MATE_IDENTITIES[view.snapshot.faces > _SAMPLE]])
    rows = rows.filter(rows["rejected"].is_null())
    vectors, labels = vectors_of(rows, view.snapshot.recipe.dimension), _numbered(rows)
    groups = (vectors[labels == label] for label in np.flatnonzero(np.bincount(labels) > 1))
    best = [float((group[1:] @ group[0]).max()) for group in groups]
    return tuple(np.percentile(best, np.arange(0.5, 100)).round(3).tolist()) if len(best) >= _ENOUGH_MATES else ()
