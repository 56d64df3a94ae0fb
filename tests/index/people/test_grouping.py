"""Who is grouped with whom, from vectors."""

import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.people import scores, stored
from benchmarks.synthetic import Faces, unit
from index.gallery.importing import import_rows
from index.objects.folder import Folder
from index.objects.opening import open_objects
from index.people import grouping
from index.people.grouping import Grouper
from index.tables.directory import Directory
from index.tables.job import Job
from index.tables.parquet import serials_in
from schemas.errors import DiskFullError
from tests.command import exported, result
from tests.galleries import add, build, create, live, remove, rows_of, searcher, vector_file, view_of
from tests.index.matching.test_poor_faces import fogged
from tests.people import group, partition, people_of

FACES = Faces(256)
PEOPLE, VECTORS = FACES.block(0, 2000)


def photos_of(centre, count, likeness=0.85, seed=0):
    noise = Faces(256, 1 + seed).strangers(count)
    return unit(likeness * centre + np.sqrt(1 - likeness**2) * noise).astype(np.float32)


def by_row(objects, count, folder="/photos"):
    people = {face["photo"]: face["person"] for face in people_of(objects).values()}
    return [people[f"{folder}/{row}.jpg"] for row in range(count)]


@pytest.mark.parametrize("parts", [1, 10])
def test_faces_are_grouped_whatever_their_order_and_ids_stay(gallery, parts):
    objects, order = create(gallery, 256), np.random.default_rng(0).permutation(len(VECTORS))
    earlier = []
    for part in np.array_split(order, parts):
        add(objects, VECTORS[part], first=len(earlier))
        assert group(objects) == len(part)
        now = by_row(objects, len(earlier) + len(part))
        assert np.mean([a == b for a, b in zip(earlier, now, strict=False)] or 1) > 0.98
        earlier = now
    found = scores(PEOPLE[order], earlier)
    assert found["pairwise precision"] > (0.995 if parts == 1 else 0.98)
    assert found["pairwise recall"] > 0.97
    commits = view_of(objects).snapshot.version
    assert group(objects) == 0
    assert view_of(objects).snapshot.version == commits
    result("reindex", "--full")
    result("cleanup", "--grace", "0s")
    assert by_row(objects, len(VECTORS)) == earlier
    assert result("group", "--full")["faces_grouped"] >= result("status")["faces"] - result("status")["duplicate_faces"]
    assert np.mean(np.array(by_row(objects, len(VECTORS))) == earlier) > 0.98
    assert result("check")["ok"]


def test_batches_over_an_index_of_several_shards_find_the_same_people(gallery, monkeypatch):
    monkeypatch.setattr("index.search.sizing.EXACT_BELOW", 1000)
    monkeypatch.setattr(grouping, "_MOST_FACES_AT_ONCE", 300)
    monkeypatch.setattr("index.tables.mapped._LEAST_ROWS", 1)
    objects, order = create(gallery, 256), np.random.default_rng(0).permutation(len(VECTORS))
    add(objects, VECTORS[order])
    assert build(objects, shard_size=1000).index == "ivf-pq"
    batches = []
    with Job(objects) as job:
        Grouper(job, map, batches.append).group_new()
    assert (sum(batches), max(batches) < 450) == (len(VECTORS), True)
    assert scores(PEOPLE[order], by_row(objects, len(VECTORS)))["pairwise F"] > 0.97


@pytest.mark.parametrize("has_room", [True, False])
def test_faces_that_a_narrow_first_search_left_alone_find_their_people_later(gallery, monkeypatch, caplog, has_room):
    def lone_faces():
        return sum(size == 1 for size in Counter(by_row(objects, len(VECTORS))).values())

    def placing(grouper, real=Grouper._place_lone_faces):
        alone_at_first.append(lone_faces())
        if not has_room:
            monkeypatch.setattr(Folder, "put_file", mock.Mock(side_effect=DiskFullError("The disk is full.")))
        return real(grouper)

    monkeypatch.setattr("index.search.sizing.EXACT_BELOW", 1000)
    monkeypatch.setattr(grouping, "lists_to_scan", lambda *_: 2)  # as small a share as 32 lists are of a large index
    monkeypatch.setattr("index.people.batch.Batch._search_templates", lambda *_: None)
    monkeypatch.setattr(Grouper, "_place_lone_faces", placing)
    add(objects := create(gallery, 256), VECTORS)
    build(objects)
    alone_at_first = []
    assert group(objects) == len(VECTORS)
    assert alone_at_first[0] > 20 + 5 * lone_faces()
    assert scores(PEOPLE, by_row(objects, len(VECTORS)))["pairwise precision"] > 0.995
    (shard,) = view_of(objects).snapshot.release.shards
    assert (shard.templates == pytest.approx(len(partition(objects)), abs=5)) == has_room
    assert ("reindex --full" in caplog.text) != has_room


@pytest.mark.parametrize("at_batch", [1, 3])
def test_faces_that_go_while_their_batch_is_searched_for_join_nobody(gallery, monkeypatch, at_batch):
    def advance(faces):
        batches.append(faces)
        if len(batches) == at_batch:
            remove(objects, gone)

    monkeypatch.setattr(grouping, "_MOST_FACES_AT_ONCE", 200)
    add(objects := create(gallery, 256), VECTORS[:1200])
    batches, gone = [], [f"/photos/{row}.jpg" for row in range(200 * at_batch + 20, 200 * at_batch + 60)]
    with Job(objects) as job:
        Grouper(job, map, advance).group_new()
    assert sum(batches) == 1200 - len(gone)
    assert live(objects, "members", "face_id") == live(objects, "faces", "face_id")


def test_a_person_with_hundreds_of_photos_in_bursts_is_one_person(gallery):
    add(objects := create(gallery, 256), VECTORS)
    shots = photos_of(FACES.strangers(1), 12)
    bursts = np.concatenate([photos_of(shot, 40, 0.97, seed) for seed, shot in enumerate(shots)])
    add(objects, bursts, folder="/star")
    group(objects)
    assert len(set(by_row(objects, len(bursts), "/star"))) == 1
    (first,) = result("people", "--limit", 1)["people"]
    assert (first["faces"], first["photos"], first["name"]) == (480, 480, None)


def test_unreadable_faces_join_nobody_and_a_chain_of_look_alikes_makes_no_giant(gallery):
    add(objects := create(gallery, 256), VECTORS)
    add(objects, fogged(FACES.strangers(300), 0.3), folder="/poor")
    steps = FACES.strangers(600)[300:]
    add(objects, unit(steps[:-2] + steps[1:-1] + steps[2:]), folder="/chain")  # each is close to the next
    group(objects)
    poor = by_row(objects, 300, "/poor")
    assert poor.count(None) > 50
    assert max(Counter(filter(None, poor)).values()) <= 2
    assert max(map(len, partition(objects))) <= 8


def test_two_faces_of_one_photo_and_two_identities_stay_apart_and_one_identity_is_one_person(gallery):
    add(objects := create(gallery, 256), VECTORS)
    twins, sisters, child, adult = (photos_of(each, 6, seed=n) for n, each in enumerate(FACES.strangers(4)))
    with Job(objects) as job:
        import_rows(job, rows_of(twins).set_column(0, "photo", [["/both.jpg"] * 2 + list("wxyz")]))
    add(objects, sisters[:2], identities="ab", folder="/named")
    add(objects, sisters[2:], folder="/sisters")
    add(objects, np.stack([child[0], adult[0]]), identities="cc", folder="/c")
    add(objects, np.concatenate([child[1:], adult[1:]]), folder="/ages")
    for full in (False, True):
        group(objects, full)
        faces = people_of(objects).values()
        assert len({face["person"] for face in faces if face["photo"] == "/both.jpg"}) == 2
        assert len(set(by_row(objects, 2, "/named"))) == 2
        assert {face["name"] for face in faces if face["photo"].startswith("/ages")} == {"c"}
    add(objects, photos_of(FACES.strangers(4)[2], 1, seed=9), folder="/later")
    group(objects)
    assert by_row(objects, 1, "/later") == by_row(objects, 1, "/c")


def test_grouping_can_be_turned_off_and_cleanup_still_finds_copies(gallery, tmp_path, monkeypatch):
    vectors = np.concatenate([VECTORS[:400], unit(VECTORS[:5] + 0.01 * FACES.strangers(5))])
    monkeypatch.setenv("FACEDEX_GROUPING", "off")
    assert result("import", vector_file(tmp_path / "v.parquet", vectors))["faces_grouped"] == 0
    assert result("cleanup")["duplicates_folded"] == 5
    assert result("people") == {"total": 0, "people": [], "all_grouped": False, "next": None}
    assert result("group")["faces_grouped"] == 400
    people = by_row(open_objects(gallery), len(vectors))
    assert people[-5:] == people[:5]


def test_a_format_1_gallery_gains_people_at_its_next_cleanup(gallery):
    shutil.unpack_archive(Path(__file__).parents[2] / "store/format-1.zip", gallery)
    assert result("people")["total"] == 0
    assert result("cleanup")["faces_grouped"] > 150
    named = {person["name"]: person["faces"] for person in result("people")["people"] if person["name"]}
    assert len(named) == result("status")["identities"]
    assert all(face["person_name"] == face["identity"] for face in exported() if face["identity"])


def test_a_directory_that_follows_the_log_agrees_with_the_files(gallery, monkeypatch):
    add(objects := create(gallery, 256), VECTORS[:400])
    group(objects)
    following = searcher(objects)
    following.directory.load()
    first, second, *_ = (person["person_id"] for person in result("people")["people"])
    changes = [
        lambda: result("label", "--person", first, "--as", "ana"),
        lambda: result("label", "--person", second, "--as", "ana"),
        lambda: (add(objects, VECTORS[400:440], first=400), group(objects)),
        lambda: result("label", "--identity", "ana", "--as", "bo"),
        lambda: result("erase", "--identity", "bo"),
    ]
    for change in changes:
        before = following.snapshot
        change()
        view, faces = view_of(objects), people_of(objects)
        following = following.after(view, serials_in(objects, set(view.snapshot.table("dead")) - set(before.files)))
        expected = [face["person"] for face in faces.values()], [face["name"] for face in faces.values()]
        assert following.directory.of(list(faces)) == expected
        with monkeypatch.context() as patch:
            patch.setattr("index.tables.directory._ROWS_A_LOOKUP", 1e-9)
            assert Directory(view).of(list(faces)) == expected


@pytest.mark.slow
def test_real_people_with_weak_photos_are_grouped_and_none_is_taken_for_a_crowd(gallery, test_data, no_ray):
    result("ingest", test_data / "data/cfp", "--model", test_data / "models/mobilefacenet")
    faces, people, _ = stored(gallery, [])
    photos = [Path(photo).parts[-3:-1] for photo in faces["photo"].to_pylist()]
    names, frontal = np.array([name for name, _ in photos]), np.array([pose == "frontal" for _, pose in photos])
    assert (people[frontal] > 0).all()
    assert scores(names, people)["BCubed precision"] > 0.975
    assert scores(names[frontal], people[frontal])["pairwise recall"] > 0.96
