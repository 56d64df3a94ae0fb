"""An index of people must still give every face. Galleries here are indexed from 1,000 faces on."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.synthetic import Archive, Faces, Families, Studio, unit
from index.objects.opening import open_objects
from index.people import look_alikes
from index.search.filters import Filter
from index.search.shard import OpenShard, Stored
from tests.command import result
from tests.galleries import add, build, create, remove, searcher, view_of
from tests.people import group

SIZE, DIMENSION = 24_000, 256
FACES = Faces(DIMENSION)
PEOPLE, VECTORS = FACES.block(0, SIZE)
PROBES = FACES.mated_probes(1500, SIZE)[1]


@pytest.fixture(scope="module", autouse=True)
def _indexed_early():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("index.search.sizing.EXACT_BELOW", 1000)
        yield


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """Indexed with no labels, and then grouped. Also the release from before grouping."""
    objects = create(str(tmp_path_factory.mktemp("grouped")), DIMENSION)
    add(objects, VECTORS)
    build(objects)
    before = view_of(objects).snapshot.release
    group(objects)
    return objects, before


@pytest.fixture
def copy(grouped, gallery):
    shutil.copytree(grouped[0].uri, gallery)
    return open_objects(gallery)


def rows_found(objects, queries, k=1):
    found = searcher(objects).nearest(queries, k)
    return np.array([int(Path(photo).stem) for photo in found.faces["photo"].to_pylist()])[found.ranking.rows]


def shards_of(objects):
    view = view_of(objects)
    return [OpenShard(objects, shard, view.snapshot.recipe.dimension) for shard in view.snapshot.release.shards]


def test_grouping_turns_an_index_of_faces_into_one_of_people(grouped):
    objects, before = grouped
    (shard,), release = shards_of(objects), view_of(objects).snapshot.release
    assert [each.ungrouped for each in (*before.shards, *release.shards)] == [SIZE, 0]
    assert len(shard.templates()) == pytest.approx(SIZE / 4, rel=0.05)
    assert release.shards[0].memory < before.shards[0].memory / 3
    assert build(objects).shards_built == 0


@pytest.mark.parametrize("k", [10, 100])
def test_nearly_all_matches_are_returned_and_status_says_how_many(copy, k):
    status, scores = result("status"), PROBES @ VECTORS.T
    is_found = np.zeros(scores.shape, bool)
    np.put_along_axis(is_found, rows_found(copy, PROBES, k), True, axis=1)
    recall = is_found[scores >= status["threshold"]].mean()
    assert recall >= 0.99
    assert status["match_recall"] == pytest.approx(recall, abs=0.01)
    assert is_found[np.arange(len(PROBES)), scores.argmax(axis=1)].mean() >= 0.99


@pytest.mark.parametrize(
    "labels",
    [PEOPLE, np.arange(SIZE) // 8, np.arange(SIZE) % 1000, np.arange(SIZE) * 0],
    ids=["right", "pairs", "mixed", "one"],
)
def test_every_face_finds_itself_however_wrong_its_group(gallery, labels):
    add(objects := create(gallery, DIMENSION), VECTORS, identities=labels)
    build(objects)
    assert np.array_equal(rows_found(objects, VECTORS)[:, 0], np.arange(SIZE))
    assert np.mean(rows_found(objects, PROBES)[:, 0] == (PROBES @ VECTORS.T).argmax(axis=1)) >= 0.97


def test_every_face_of_an_archive_finds_itself_and_no_person_is_split_over_shards(gallery):
    people, vectors = Archive(DIMENSION).block(0, SIZE)
    order = np.random.default_rng(0).permutation(SIZE)
    objects = create(gallery, DIMENSION)
    for first in range(0, SIZE, SIZE // 4):
        add(objects, vectors[order[first:][: SIZE // 4]], first=first, identities=people[order[first:][: SIZE // 4]])
    assert build(objects, shard_size=SIZE // 3).shards == 3
    assert np.array_equal(rows_found(objects, vectors[order])[:, 0], np.arange(SIZE))
    assert sum(len(shard.faces["identity"].unique()) for shard in shards_of(objects)) == people[-1] + 1
    assert len(list(Path(gallery).rglob("*.vectors"))) == 3


def test_a_person_with_two_looks_has_a_template_for_each(gallery):
    looks = np.repeat(FACES.strangers(2), [60, 12], axis=0)
    two = unit(0.85 * looks + 0.53 * Faces(DIMENSION).block(5, 4 * len(looks))[1][::4])
    add(objects := create(gallery, DIMENSION), np.vstack([two, VECTORS]), identities=["two"] * len(two) + [*PEOPLE])
    build(objects)
    (shard,) = shards_of(objects)
    firsts, counts = shard.spans(shard.templates())
    assert sorted(counts[np.array(shard.faces["identity"].take(firsts)) == "two"]) == [12, 60]


def test_erasures_corrections_and_newer_faces_hide_no_face(copy):
    remove(copy, [f"/photos/{row}.jpg" for row in range(400) if row % 4 != 3])
    corrected = searcher(copy).nearest(VECTORS[403:404], 1).faces["face_id"][0].as_py()
    result("label", "--face", corrected, "--as", "somebody else")
    add(copy, PROBES[:200], first=SIZE)
    rows = np.array([*range(3, 400, 4), *range(400, 800), *range(SIZE, SIZE + 200)])
    for _ in ("in the tail", "in a shard of their own"):
        assert np.array_equal(rows_found(copy, np.vstack([VECTORS, PROBES])[rows])[:, 0], rows)
        build(copy)
    # The older photos of their people are found too, which a clear match in another shard must not cut off.
    assert np.mean(rows_found(copy, PROBES[:200], 2)[:, 1] < SIZE) > 0.9


def test_a_person_with_20000_faces_is_read_only_for_a_probe_that_is_near(gallery, monkeypatch):
    star = unit(0.83 * FACES.strangers(1) + 0.56 * Faces(DIMENSION, photos=1).block(7, 20_000)[1])
    add(objects := create(gallery, DIMENSION), np.vstack([star, VECTORS]), identities=["star"] * len(star) + [*PEOPLE])
    build(objects)
    assert np.array_equal(rows_found(objects, star[::40])[:, 0], np.arange(0, len(star), 40))

    opened, read, real = searcher(objects), [], Stored.vectors
    monkeypatch.setattr(Stored, "vectors", lambda shard, numbers: read.append(len(numbers)) or real(shard, numbers))
    opened.nearest(star[:50], 10)
    assert len(star) <= sum(read) < 1.2 * len(star)
    read.clear()
    opened.nearest(unit(0.1 * star[:1] + FACES.strangers(2)[1:]), 100)
    assert sum(read) < 1000


def test_a_small_group_that_lies_off_the_coded_axes_gets_all_its_matches(gallery):
    """They span few dimensions, so they match each other by chance, and grouping merges some of them."""
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((DIMENSION, 64)))[0].T.astype(np.float32)
    few = Faces(64, seed=1, photos=2)
    vectors, probes = np.vstack([VECTORS, few.block(0, 600)[1] @ axes]), few.mated_probes(300, 600)[1] @ axes
    objects = create(gallery, DIMENSION)
    add(objects, vectors)
    build(objects)
    group(objects)
    remove(objects, [f"/photos/{SIZE}.jpg"])
    scores = probes @ vectors.T
    scores[:, SIZE] = -1
    wanted = np.argwhere(scores >= searcher(objects).matcher.threshold(0.01, len(vectors)).threshold)
    found = rows_found(objects, probes, 100)
    assert len(wanted) > 2 * len(probes)
    assert (found[wanted[:, 0]] == wanted[:, 1:]).any(axis=1).mean() > 0.995
    assert SIZE not in found
    assert all(len(set(line)) == 100 for line in found)


def test_better_photos_are_searched_with_fewer_lists(tmp_path):
    def share(faces):
        people, vectors = faces.block(0, SIZE)
        add(objects := create(str(tmp_path / type(faces).__name__), DIMENSION), vectors, identities=people)
        summary, probes = build(objects), faces.mated_probes(1500, SIZE)[1]
        assert np.mean(rows_found(objects, probes)[:, 0] == (probes @ vectors.T).argmax(axis=1)) >= 0.99
        return summary.probes / summary.lists

    assert share(Studio(DIMENSION)) < share(FACES)


def test_a_wide_filter_gives_the_best_faces_that_pass(copy, monkeypatch):
    monkeypatch.setattr("index.search.shard_search._EXACT_ROWS", 100)
    under = np.array([row for row in range(SIZE) if str(row).startswith("1")])
    scores = PROBES[:200] @ VECTORS[under].T
    found = searcher(copy).nearest(PROBES[:200], 5, Filter(prefixes=("/photos/1",)))
    assert all(photo.startswith("/photos/1") for photo in found.faces["photo"].to_pylist())
    assert (found.ranking.rows >= 0).all()
    has_mate = scores.max(axis=1) > 0.5
    assert np.mean(np.abs(found.ranking.scores[:, 0] - scores.max(axis=1))[has_mate] < 1e-3) > 0.97


@pytest.mark.parametrize("labelled", [True, False])
def test_relatives_that_a_sample_misses_raise_the_threshold_to_its_rate(gallery, monkeypatch, labelled):
    monkeypatch.setattr("index.matching.calibration.SAMPLE", 1000)
    monkeypatch.setattr(look_alikes, "LEAST_FACES", SIZE)
    families = Families(DIMENSION)
    people, vectors = families.block(0)
    add(objects := create(gallery, DIMENSION), vectors, identities=people if labelled else None)
    build(objects)
    group(objects)
    best = (families.strangers(4000) @ vectors.T).max(axis=1)
    assert 0.004 < np.mean(best >= result("status")["threshold"]) < 0.02


def test_an_erased_person_with_many_faces_leaves_k_other_hits(gallery):
    star = unit(0.83 * FACES.strangers(1) + 0.56 * Faces(DIMENSION, photos=1).block(7, 500)[1])
    add(
        objects := create(gallery, DIMENSION),
        np.vstack([star, VECTORS[:4000]]),
        identities=["star"] * 500 + [*PEOPLE[:4000]],
    )
    build(objects)
    remove(objects, [f"/photos/{row}.jpg" for row in range(500)])
    found = searcher(objects).nearest(star[:20], 10)
    assert ((found.ranking.rows >= 0).all(), "star" in found.faces["identity"].to_pylist()) == (True, False)
