import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import faiss
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.synthetic import Faces
from index.objects.opening import open_objects
from index.search import quantizer
from index.search import searcher as searcher_module
from index.search.fetching import stored_faces
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.search.shard import OpenShard, records_of, vectors_in
from index.search.shard_set import ShardSet
from index.search.terms import rows_passing, terms_of
from index.tables.job import Job
from index.tables.keys import key_of, keys_of
from index.text import composed
from schemas.errors import GalleryError
from schemas.log import Change
from schemas.tables import HITS
from tests.galleries import add, build, create, random_vectors, remove, searcher, view_of
from tests.index.search.conftest import FACES, PROBES, SIZE, VECTORS


@pytest.fixture
def copy(indexed, gallery):
    shutil.copytree(indexed[0].uri, gallery)
    return open_objects(gallery)


def rows_found(objects, queries, k=1, **options):
    results = searcher(objects).search(queries, k, 0.01, **options)
    return np.array([[int(Path(hit.photo).stem) for hit in result.hits] for result in results])


def test_ivf_pq_agrees_with_exact_search_and_says_how_well(indexed):
    objects, summary = indexed
    agreement = np.mean(rows_found(objects, PROBES)[:, 0] == (PROBES @ VECTORS.T).argmax(axis=1))
    assert (summary.index, summary.faces, summary.shards) == ("ivf-pq", SIZE, 2)
    assert summary.probes < summary.lists
    assert agreement >= 0.99
    assert summary.recall == pytest.approx(agreement, abs=0.01)


def test_scores_are_true_cosines_best_first(indexed):
    (result,) = searcher(indexed[0]).search(PROBES[:1], 50, 0.01)
    scores = [hit.score for hit in result.hits]
    assert scores == sorted(scores, reverse=True)
    assert scores == pytest.approx([VECTORS[int(Path(hit.photo).stem)] @ PROBES[0] for hit in result.hits], abs=2e-4)


def test_codes_and_ids_take_under_8_bytes_a_face_at_four_photos_a_person(indexed):
    assert sum(shard.codes.size for shard in view_of(indexed[0]).snapshot.release.shards) < 8 * SIZE


def test_a_small_gallery_is_searched_exactly_before_and_after_a_release(place):
    objects, vectors = create(place), random_vectors(300)
    assert rows_found(objects, vectors[:2], 3).tolist() == [[], []]
    add(objects, vectors[:200])
    assert build(objects).index == "exact"
    assert build(objects).shards_built == 0
    add(objects, vectors[200:], first=200)
    assert np.array_equal(rows_found(objects, vectors, 3), np.argsort(-vectors @ vectors.T)[:, :3])
    assert rows_found(objects, vectors[:1], 1000).shape == (1, 300)


def test_new_faces_are_found_at_once_and_then_indexed_without_retraining(copy):
    before = view_of(copy).snapshot.release
    new = FACES.block(2, 1000)[1]
    add(copy, new[:500], first=SIZE)
    assert rows_found(copy, new[:5]).ravel().tolist() == list(range(SIZE, SIZE + 5))
    assert (build(copy).shards, view_of(copy).snapshot.release.training) == (3, before.training)

    add(copy, new[500:], first=SIZE + 500)
    assert build(copy).shards == 3  # the small shard took them in
    assert set(before.shards) < set(view_of(copy).snapshot.release.shards)
    assert rows_found(copy, new).ravel().tolist() == list(range(SIZE, SIZE + 1000))


def test_a_later_release_shares_the_shards_that_it_kept(copy):
    earlier, new = searcher(copy), FACES.block(2, 500)[1]
    add(copy, new, first=SIZE)
    remove(copy, ["/photos/0.jpg"])
    build(copy)
    with mock.patch("faiss.read_index", wraps=faiss.read_index) as reading:
        later = Searcher(view_of(copy), earlier=earlier)
    read = {Path(call.args[0]).name for call in reading.call_args_list}
    assert [Path(shard.codes.name).name in read for shard in later.release.shards] == [False, False, True]
    queries = np.vstack([VECTORS[:50], new[:50]])
    assert later.search(queries, 3, 0.01) == searcher(copy).search(queries, 3, 0.01)
    assert [each.search(queries[:1], 1, 0.01)[0].hits[0].score > 0.999 for each in (earlier, later)] == [True, False]


def test_a_worker_with_little_room_reads_new_codes_only_at_its_first_search(copy, monkeypatch):
    """By then it has freed the release before."""
    earlier = searcher(copy)
    build(copy, full=True, shard_size=SIZE // 2)
    monkeypatch.setattr("index.memory.in_use", lambda: 1)
    with mock.patch("faiss.read_index", wraps=faiss.read_index) as reading:

        def codes_read():
            return sum(call.args[0].endswith(".codes") for call in reading.call_args_list)

        later, old_shards = Searcher(view_of(copy), earlier=earlier), weakref.ref(earlier._shards._shards[0])
        del earlier
        assert (codes_read(), old_shards()) == (0, None)
        with ThreadPoolExecutor(4) as threads:
            answers = list(threads.map(lambda _: later.search(PROBES[:20], 3, 0.01), range(4)))
        assert codes_read() == len(later.release.shards)
    assert answers == [searcher(copy).search(PROBES[:20], 3, 0.01)] * 4


def test_stored_faces_are_fetched_by_id_from_shards_and_tail(copy):
    new = FACES.block(2, 8)[1]
    add(copy, new, first=SIZE)
    rows = [*range(0, SIZE, 997), SIZE + 3]
    ids = view_of(copy).lookup("faces", keys_of(f"/photos/{row}.jpg" for row in rows))["face_id"].to_pylist()
    remove(copy, ["/photos/0.jpg"])
    other_face_of_a_photo = f"{key_of('/photos/1.jpg'):016x}{0:016x}"
    faces, vectors = stored_faces(searcher(copy), [*ids, other_face_of_a_photo])
    found = [int(Path(photo).stem) for photo in faces["photo"].to_pylist()]
    assert sorted(found) == rows[1:]
    assert np.allclose(vectors, np.vstack([VECTORS, new])[found], atol=1e-3)


@pytest.mark.parametrize("change", ["growth", "imbalance"])
def test_a_gallery_that_has_outgrown_its_training_is_retrained(copy, change):
    release = view_of(copy).snapshot.release
    if change == "growth":
        small = release.training.model_copy(update={"faces": SIZE // 5})
        with Job(copy) as job:
            job.publish(lambda _: Change(release=release.model_copy(update={"training": small})))
    else:
        alike = VECTORS[0] + 0.3 * FACES.strangers(10_000)
        add(copy, alike / np.linalg.norm(alike, axis=1, keepdims=True), first=SIZE)
        assert not build(copy).retrained
    assert build(copy).retrained


def test_k_hits_come_back_when_the_nearest_thousand_are_dead(copy):
    order = np.argsort(-VECTORS @ PROBES[0])
    remove(copy, [f"/photos/{row}.jpg" for row in order[:1000]])
    (found,) = rows_found(copy, PROBES[:1], 10)
    assert len(found) == 10
    assert set(found) <= set(order[1000:1200])
    assert build(copy).shards_built == 0  # too few are dead to be worth a rewrite


def test_shards_with_many_dead_rows_are_rewritten(copy):
    add(copy, FACES.block(2, 10_000)[1], first=SIZE)
    build(copy)
    remove(copy, [f"/photos/{SIZE + row}.jpg" for row in range(3000)])
    assert build(copy).shards_built == 1
    assert view_of(copy).snapshot.release.faces == SIZE + 7000


def test_a_rewritten_shard_has_templates_of_its_live_faces_alone(copy, cache):
    remove(copy, [f"/photos/{row}.jpg" for row in range(0, SIZE, 500)])
    assert build(copy, most_dead=0).shards_built == 2
    for shard in (OpenShard(copy, each, 128) for each in view_of(copy).snapshot.release.shards):
        templates = shard.templates()
        firsts, counts = shard.spans(templates)
        rows = [int(Path(photo).stem) for photo in shard.faces["photo"].to_pylist()]
        means = np.add.reduceat(VECTORS[rows], firsts) / counts[:, None]
        assert np.abs(shard.vectors(templates) - means).max() < 1e-3
    assert rows_found(copy, VECTORS[1::500]).ravel().tolist() == list(range(1, SIZE, 500))


def test_a_shard_whose_lists_hold_few_faces_is_scanned_once_and_still_gives_k_hits(copy, monkeypatch):
    add(copy, FACES.strangers(12), first=SIZE)
    build(copy)
    small, scans, real = view_of(copy).snapshot.release.shards[-1], [], OpenShard.candidates
    monkeypatch.setattr(OpenShard, "candidates", lambda *arguments: scans.append(1) or real(*arguments))
    found = ShardSet(view_of(copy), [small]).search(PROBES[:50], 12, Filter())
    assert (small.faces, len(scans), (found.ranking.rows >= 0).all()) == (12, 1, True)


def test_a_face_removed_during_a_build_stays_removed(copy):
    def removing_first(function, tasks):
        if function.__name__ == "fill":
            remove(copy, ["/photos/7.jpg"])
        return map(function, tasks)

    build(copy, removing_first, full=True)
    assert 7 not in rows_found(copy, VECTORS[7:8], 10)


def test_a_killed_build_leaves_the_old_release_and_its_finished_shards_are_reused(copy):
    def dying(function, tasks):
        for task in tasks:
            yield function(task)
            if function.__name__ == "fill":
                raise KeyboardInterrupt

    before = view_of(copy).snapshot.release
    with pytest.raises(KeyboardInterrupt):
        build(copy, dying, full=True, shard_size=20_000)
    assert view_of(copy).snapshot.release == before
    summary = build(copy, full=True, shard_size=20_000)
    assert (summary.shards_reused, summary.shards_built) == (1, 2)
    assert rows_found(copy, VECTORS[::1000]).ravel().tolist() == list(range(0, SIZE, 1000))


@pytest.mark.parametrize("kind", ["codes", "vectors", "rows", "terms"])
def test_a_missing_shard_file_is_an_error_that_a_full_reindex_repairs(copy, kind):
    copy.delete(getattr(view_of(copy).snapshot.release.shards[1], kind).name)
    with pytest.raises(GalleryError, match="reindex --full"):
        searcher(copy)
    build(copy, full=True)
    assert rows_found(copy, VECTORS[:1]).tolist() == [[0]]


def test_a_shard_from_a_bucket_is_verified_and_then_cached(moto, new_bucket):
    objects, vectors = create(new_bucket(moto)), random_vectors(50, seed=71)
    add(objects, vectors)
    build(objects)
    name = view_of(objects).snapshot.release.shards[0].vectors.name
    good = objects.get(name)
    objects.put(name, good[::-1])
    with pytest.raises(GalleryError, match="damaged"):
        searcher(objects)
    objects.put(name, good)
    searcher(objects)
    objects.delete(name)
    assert rows_found(objects, vectors[:1]).tolist() == [[0]]


def test_filters_return_k_hits_however_narrow(copy):
    add(copy, FACES.strangers(3), first=SIZE, identities=["9"] * 3, folder="/new")
    assert set(rows_found(copy, PROBES[:1], 10, only=Filter(identities=("9",)))[0]) == {
        36,
        37,
        38,
        39,
        SIZE,
        SIZE + 1,
        SIZE + 2,
    }
    under = np.array([row for row in range(SIZE) if str(row).startswith("12")])
    found = rows_found(copy, PROBES[:3], 5, only=Filter(prefixes=("/photos/12",)))
    assert np.array_equal(found, under[np.argsort(-PROBES[:3] @ VECTORS[under].T)[:, :5]])
    assert (rows_found(copy, FACES.strangers(3), 5, only=Filter(prefixes=("/photos/",))) < SIZE).sum() == 15


def test_one_person_with_10000_photos_crowds_nobody_out(copy):
    alike = VECTORS[0] + 0.3 * FACES.strangers(10_000)
    add(copy, alike / np.linalg.norm(alike, axis=1, keepdims=True), first=SIZE, identities=["star"] * 10_000)
    build(copy)
    (result,) = searcher(copy).search(VECTORS[:1], 5, 0.01, per_identity=True)
    names = [hit.identity for hit in result.hits]
    assert names[:2] == ["0", "star"]
    assert len(set(names)) == 5


def test_with_many_lists_a_face_still_goes_to_one_of_its_nearest(first_shard):
    projected = first_shard[1].project(VECTORS)
    many = replace(first_shard[1], centroids=projected[: 8192 * 4 : 4].copy())
    faces = projected[40_000:40_500]
    scores = faces @ many.centroids.T
    nearer = (scores > scores[np.arange(500), many.assign(faces), None]).sum(axis=1)
    assert len(many.centroids) > quantizer.FLAT_ASSIGNMENT_LISTS
    assert np.percentile(nearer, 90) <= 1


@pytest.mark.parametrize(("lists", "coded"), [(8192, 128), (8192, 256), (65_536, 128)])
def test_with_many_lists_a_face_still_goes_to_its_nearest_as_a_rule(first_shard, lists, coded):
    many, faces = replace(first_shard[1], centroids=random_vectors(lists, coded)), random_vectors(500, coded, seed=1)
    assert lists > quantizer.FLAT_ASSIGNMENT_LISTS
    assert np.mean(many.assign(faces) == (faces @ many.centroids.T).argmax(axis=1)) >= 0.85


@pytest.mark.parametrize("dimension", [20, 100, 512])
def test_vectors_that_crowd_round_one_direction_are_indexed_at_any_dimension(gallery, dimension):
    people = random_vectors(50_000, dimension)
    vectors, probes = (
        each + 2 * people[0] for each in (people, people[:300] + 0.6 * random_vectors(300, dimension, 1))
    )
    vectors, probes = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (vectors, probes))
    objects = create(gallery, dimension)
    add(objects, vectors)
    assert build(objects).index == "ivf-pq"
    assert np.mean(rows_found(objects, probes)[:, 0] == (probes @ vectors.T).argmax(axis=1)) >= 0.99


def test_faces_unlike_the_rest_are_stored_in_more_lists_and_shown_once(gallery, cache):
    faces, odd = Faces(128), random_vectors(300, 128)
    add(objects := create(gallery, 128), np.vstack([odd, faces.block(0)[1]]))
    build(objects)
    (shard,) = view_of(objects).snapshot.release.shards
    assert 600 < OpenShard(objects, shard, 128).codes.ntotal - shard.faces < 2000
    for row, result in enumerate(searcher(objects).search(odd, 20, 0.01)):
        assert (result.hits[0].photo, len({hit.face_id for hit in result.hits})) == (f"/photos/{row}.jpg", 20)


def test_a_face_that_several_queries_match_keeps_its_best_score(gallery):
    apart, crowded = np.eye(128, dtype=np.float32)[:2]
    both = 0.8 * apart + 0.6 * crowded
    crowd = crowded + 0.5 * random_vectors(2 * searcher_module._FIRST_MATCHES, 128, seed=1)
    objects = create(gallery, 128)
    add(objects, np.vstack([both, crowd, random_vectors(2000, 128)]))
    build(objects)

    hits = searcher(objects).matches(np.stack([apart, crowded]), fpir=0.01)

    assert len(hits) == 1 + len(crowd)
    assert [hit.score for hit in hits if hit.photo == "/photos/0.jpg"] == [pytest.approx(0.8, abs=0.01)]


def test_a_record_gives_back_every_finite_half_precision_value():
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].astype(np.float32).reshape(-1, 64)
    assert np.array_equal(vectors_in(records_of(np.arange(len(values)), values)), values)


names = st.text("ab/é\u0301e\0z", min_size=1, max_size=3)


@given(
    st.lists(st.tuples(names, st.none() | names, st.none() | st.lists(names, max_size=2)), min_size=1, max_size=12),
    st.lists(names, max_size=2),
    st.lists(names, max_size=2),
)
def test_terms_lead_to_the_rows_that_a_pass_over_all_rows_finds(faces, identities, prefixes):
    rows = [
        {"photo": photo, "identity": identity, "copies": copies and [{"photo": each} for each in copies]}
        for photo, identity, copies in faces
    ]
    table = pa.concat_tables(pa.Table.from_pylist(part, HITS) for part in (rows[:5], rows[5:]))
    only = Filter(tuple(identities), tuple(prefixes))
    assume(only.narrows)
    wanted = [
        row
        for row, (photo, identity, copies) in enumerate(faces)
        if (identity in identities or not identities)
        and any(
            composed(path).startswith(composed(each)) for path in (photo, *(copies or ())) for each in prefixes or [""]
        )
    ]
    assert rows_passing(terms_of(table), only).tolist() == wanted
