"""Keeping a gallery's match threshold, and the penalties of its poor faces, true to the faces that it holds."""

import numpy as np
import pyarrow as pa

from index.matching.crowds import find_crowds
from index.matching.matcher import Matcher
from index.matching.strangers import ENOUGH_PEOPLE, fit_strangers
from index.matching.thresholds import cautious, score_at, stretch
from index.objects.blobs import store_bytes
from index.tables.job import Job
from index.tables.parquet import vectors_of
from index.tables.sampling import sample_faces
from index.tables.segments import file_name
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.errors import GalleryError
from schemas.log import Calibration, Change, Model
from schemas.readability import PoorRegions, Readability
from schemas.snapshot import Snapshot

SAMPLE = 20_000  # faces
_USUAL_RATE = 0.01
# Each identity costs a look-up, which is more expensive in a gallery larger than the sample.
_MATE_IDENTITIES, _MATE_IDENTITIES_IF_LARGE = 1000, 64
_ENOUGH_MATES = 20


def recalibrate(job: Job, finished: bool, pack: PoorRegions | None = None, force: bool = False) -> None:
    """Calibrate again if the gallery has changed by a tenth or, while the run is not `finished`, if it has doubled.

    `pack` has the poor regions of the gallery's pack. Without it, the regions that the gallery has stored are kept.
    """
    most_drift = 1.1 if finished else 2
    if force or _drift(job.head) > most_drift or _is_incomplete(job.head, pack):
        view = View(job.objects, job.head)
        try:
            pack = pack or Matcher.of(view).readability.pack
        except GalleryError:
            if not force:  # a forced run goes on, and so replaces the damaged file
                raise
        calibration = calibrate(view, job.id, pack)
        job.publish(lambda head: Change(calibration=_keeping_whole(calibration, head.calibration)))


def _keeping_whole(new: Calibration, last: Calibration | None) -> Calibration:
    """What searches of the whole gallery have shown holds until they are repeated, or the gallery is small again."""
    if last is None or new.faces <= SAMPLE:
        return new
    return new.model_copy(update={"whole": last.whole, "searched": last.searched})


def calibrate(view: View, job: str, pack: PoorRegions | None) -> Calibration:
    """Measure a sample of the gallery, and store its penalties in the job's folder. Commits nothing."""
    snapshot = view.snapshot
    vectors, labels, identities = _sample(view)
    strangers, readability = measure(vectors, labels, snapshot.recipe.model, pack)
    measured = {
        "faces": snapshot.faces,
        "labelled": snapshot.labelled,
        "mate_scores": _mate_scores(view, identities, readability),
        "readability": store_bytes(view.objects, file_name(job, "readability"), readability.to_bytes()),
        "knows_pack": pack is not None,
        "erased": snapshot.erased,
    }
    return strangers.model_copy(update=measured)


def measure(
    vectors: Floats, labels: Ints, model: Model | None, pack: PoorRegions | None
) -> tuple[Calibration, Readability]:
    """Fit the strangers' scores and find the poor regions in a sample of a gallery's faces.

    `labels` numbers the identities, with -1 for none. A sample of too few people gets the cautious calibration.
    """
    readability, fallback = Readability(pack, find_crowds(vectors, labels, pack)), cautious(model)
    fitted = fit_strangers(vectors, labels, readability.penalties(vectors))
    fallback = fallback.model_copy(update={"bulk": fitted and fitted.bulk})
    if fitted and fitted.probes >= ENOUGH_PEOPLE:
        return fitted, readability
    # Vectors of an unknown model may all lie close together, so even a fit to few people is used if it is stricter.
    if fitted and not model:
        fitted_threshold = score_at(fitted, _USUAL_RATE, len(vectors))
        fallback_threshold = score_at(fallback, _USUAL_RATE, len(vectors))
        if fitted_threshold > fallback_threshold:
            return fitted, readability
    return fallback, readability


def matcher_for(view: View, pack: PoorRegions | None) -> Matcher:
    """The gallery's matcher, completed in memory where no writer has stored the penalties yet."""
    snapshot, stored = view.snapshot, Matcher.of(view)
    if not _is_incomplete(snapshot, pack):
        return stored
    if snapshot.calibration and not snapshot.calibration.readability:  # of format 1
        vectors, labels, _ = _sample(view)
        calibration, readability = measure(vectors, labels, snapshot.recipe.model, pack)
        return Matcher(snapshot.model_copy(update={"calibration": calibration}), readability)
    return Matcher(snapshot, Readability(pack, stored.readability.gallery))


def _is_incomplete(snapshot: Snapshot, pack: PoorRegions | None) -> bool:
    """Whether the stored calibration lacks its penalties, or lacks the poor regions that `pack` offers."""
    last = snapshot.calibration
    if last is None:
        return pack is not None
    return not last.readability or (pack is not None and not last.knows_pack)


def _drift(snapshot: Snapshot) -> float:
    """How many times larger or smaller the gallery, or its labelled part, has become."""
    last = snapshot.calibration
    if last is None:
        return _ratio(0, snapshot.faces)
    return max(_ratio(last.faces, snapshot.faces), _ratio(last.labelled, snapshot.labelled))


def _ratio(a: int, b: int) -> float:
    """The larger count over the smaller, smoothed so that either may be 0."""
    return (max(a, b) + 0.1) / (min(a, b) + 0.1)


def _sample(view: View) -> tuple[Floats, Ints, list[str]]:
    """Some faces' vectors and identity numbers, and the identities among them."""
    dimension = view.snapshot.recipe.dimension
    if not view.snapshot.faces:
        return np.empty((0, dimension), np.float32), np.empty(0, np.int64), []
    rows = pa.concat_tables(sample_faces(view, SAMPLE, ["identity", "embedding"]))
    return vectors_of(rows, dimension), _numbered(rows), rows["identity"].drop_null().unique().to_pylist()


def _numbered(rows: pa.Table) -> Ints:
    """A number for each row's identity, or -1 if it has none."""
    return np.asarray(rows["identity"].combine_chunks().dictionary_encode().indices.fill_null(-1), np.int64)


def _mate_scores(view: View, identities: list[str], readability: Readability) -> tuple[float, ...]:
    """Percentiles of the best score, less the penalties, between one face of an identity and its others."""
    most = _MATE_IDENTITIES_IF_LARGE if view.snapshot.faces > SAMPLE else _MATE_IDENTITIES
    rows = view.of_identities(identities[:most])
    rows = rows.filter(rows["rejected"].is_null())
    vectors, labels = vectors_of(rows, view.snapshot.recipe.dimension), _numbered(rows)
    penalties, best = readability.penalties(vectors), []
    for label in np.flatnonzero(np.bincount(labels) > 1):
        first, *others = np.flatnonzero(labels == label)
        with_others = stretch(vectors[others] @ vectors[first]) - penalties[others]
        best.append(np.tanh(with_others.max() - penalties[first]))
    if len(best) < _ENOUGH_MATES:
        return ()
    return tuple(np.percentile(best, np.arange(0.5, 100)).round(3).tolist())
