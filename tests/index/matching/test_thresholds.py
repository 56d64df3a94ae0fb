import numpy as np
import pytest

from benchmarks.synthetic import Faces, unit
from index.gallery.status import gallery_status
from index.matching.calibration import recalibrate
from index.matching.thresholds import threshold_for
from index.tables.job import Job
from tests.galleries import add, create, random_vectors, searcher, view_of

FACES = Faces(128)
PEOPLE, VECTORS = FACES.block(0, 20_000)
STRANGERS = FACES.strangers(4000)


def calibrated(gallery, vectors, identities=None):
    objects = create(gallery, vectors.shape[1])
    add(objects, vectors, identities=identities)
    with Job(objects) as job:
        recalibrate(job, finished=True)
    return objects


def matched(objects, probes, fpir=0.01):
    return np.mean([result.hits[0].match for result in searcher(objects).search(probes, 1, fpir)])


@pytest.mark.parametrize("basis", ["labels", "gallery"])
def test_strangers_match_no_more_often_than_stated_and_mates_still_do(gallery, basis):
    objects = calibrated(gallery, VECTORS[:2000], PEOPLE[:2000] if basis == "labels" else None)
    assert gallery_status(view_of(objects), 0.01).threshold_basis == basis
    assert matched(objects, STRANGERS) <= 0.015
    assert 0.02 < matched(objects, STRANGERS, fpir=0.1) <= 0.12
    assert matched(objects, FACES.mated_probes(500, 2000)[1]) > 0.93


def test_the_rate_holds_as_the_gallery_grows_past_its_calibration(gallery):
    objects = calibrated(gallery, VECTORS[:2000], PEOPLE[:2000])
    before = gallery_status(view_of(objects), 0.01)
    add(objects, VECTORS[2000:], first=2000)
    after = gallery_status(view_of(objects), 0.01)
    assert after.threshold > before.threshold
    assert (before.threshold_extrapolated, after.threshold_extrapolated) == (False, True)
    assert matched(objects, STRANGERS) <= 0.015


def test_a_person_who_appears_1000_times_without_a_label_does_not_raise_the_threshold(gallery):
    star = unit(0.82 * VECTORS[-1] + 0.57 * random_vectors(1000, 128))
    objects = calibrated(gallery, np.vstack([VECTORS[:800], star]))
    assert gallery_status(view_of(objects), 0.01).threshold_basis == "gallery"
    assert matched(objects, STRANGERS) <= 0.015
    assert matched(objects, FACES.mated_probes(500, 800)[1]) > 0.93


def test_status_predicts_the_share_of_true_matches(gallery):
    objects = calibrated(gallery, VECTORS[:4000], PEOPLE[:4000])
    predicted = gallery_status(view_of(objects), 1e-5).true_match_rate
    assert predicted == pytest.approx(matched(objects, FACES.mated_probes(1000, 4000)[1], 1e-5), abs=0.1)
    assert predicted < gallery_status(view_of(objects), 0.01).true_match_rate


def test_a_tiny_gallery_uses_a_cautious_value(gallery):
    objects = calibrated(gallery, random_vectors(3, 512))
    assert gallery_status(view_of(objects), 0.01).threshold_basis == "pack"
    assert matched(objects, random_vectors(500, 512, seed=1)) == 0
    assert matched(objects, random_vectors(3, 512)) == 1


def test_a_few_vectors_of_an_unknown_model_that_all_lie_close_do_not_all_match(gallery):
    crowded = unit(random_vectors(1030, 128) + 2 * random_vectors(1, 128, seed=5))
    assert matched(calibrated(gallery, crowded[:30]), crowded[30:]) < 0.05


def test_a_one_to_one_threshold_holds_its_rate(gallery):
    snapshot = view_of(calibrated(gallery, VECTORS[:2000], PEOPLE[:2000])).snapshot
    assert 0.0003 < np.mean(threshold_for(snapshot, 0.001, faces=1).threshold <= STRANGERS @ VECTORS[:500].T) < 0.002
