import json
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path

import pytest

from index.gallery.erasure import Target, erase
from index.log.commits import Log
from index.objects.opening import open_objects
from index.tables.compaction import compact
from index.tables.job import Job
from schemas.errors import GalleryError, StorageError
from schemas.log import FORMAT, Change
from schemas.snapshot import Snapshot
from tests.galleries import add, create, live, random_vectors, removal, remove, view_of


def count_once(objects):
    with Job(objects) as job:
        job.publish(lambda _: Change(counts={"faces.accepted": 1}))


def test_opening_takes_a_few_reads_however_long_the_log(place, monkeypatch):
    objects = create(place)
    with Job(objects) as job:
        for _ in range(46):
            job.publish(lambda _: Change(counts={"faces.accepted": 1}))
    reads = []
    monkeypatch.setattr(objects, "get", lambda key, get=objects.get: reads.append(key) or get(key))
    snapshot = Log(objects).require()
    assert (snapshot.version, snapshot.faces) == (47, 46)
    assert len(reads) <= 9

    objects.delete("log/checkpoint.json")
    assert Log(objects).require() == snapshot


@pytest.mark.parametrize("place", ["folder", "seaweedfs"], indirect=True)
def test_racing_jobs_all_land(place):
    objects = create(place)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(count_once, [objects] * 18))
    assert view_of(objects).snapshot.faces == 18


@pytest.mark.parametrize("fate", ["reply lost", "request lost", "retry refused"])
def test_a_commit_of_unknown_fate_lands_exactly_once(place, monkeypatch, fate):
    objects = create(place)

    def flaky(key, data):
        monkeypatch.setattr(objects, "create", real)
        if fate != "request lost":
            real(key, data)
        if fate == "retry refused":
            return False
        raise StorageError("timed out")

    real = objects.create
    monkeypatch.setattr(objects, "create", flaky)
    count_once(objects)
    assert view_of(objects).snapshot.faces == 1


def test_an_edit_loses_only_to_another_edit_of_the_same_photo(place):
    objects = create(place)
    add(objects, random_vectors(3))
    with Job(objects) as slow:
        segments = [removal(slow, ["/photos/0.jpg"]), removal(slow, ["/photos/1.jpg"])]
        remove(objects, ["/photos/0.jpg"])
        assert slow.commit(segments) == [False, True]
    assert live(objects) == ["/photos/2.jpg"]
    assert view_of(objects).snapshot.faces == 1


def test_a_job_holds_a_lease_and_cannot_commit_once_revoked(place):
    objects = create(place)
    with Job(objects) as job:
        assert [entry.key for entry in objects.entries("leases/")] == [f"leases/{job.id}.json"]
        with Job(objects) as other:
            other.publish(lambda _: Change(revoked=(job.id,)))
        for _ in range(2):
            with pytest.raises(GalleryError, match="revoked"):
                job.publish(lambda _: Change())
    assert not list(objects.entries("leases/"))


def test_the_log_names_no_photo_and_no_person(gallery):
    objects = create(gallery)
    for first in range(9):
        add(objects, random_vectors(1), first=first, identities=["Ana Lima"], folder="/holiday")
    text = "".join(path.read_text() for path in Path(gallery, "log").iterdir())
    assert "faces.parquet" in text
    assert "Ana" not in text
    assert "holiday" not in text


def test_a_place_with_other_files_is_not_made_a_gallery(place):
    objects = open_objects(place)
    objects.put("taxes.pdf", b"mine")
    with pytest.raises(GalleryError, match="not a gallery"):
        create(place)
    assert [entry.key for entry in objects.entries()] == ["taxes.pdf"]


def test_a_newer_format_is_refused(place):
    objects = create(place)
    objects.put("log/000000000002.json", json.dumps({"format": FORMAT + 1, "something": "new"}).encode())
    with pytest.raises(GalleryError, match="Upgrade facedex"):
        view_of(objects)


def test_a_damaged_commit_is_named(gallery):
    objects = create(gallery)
    objects.put("log/000000000002.json", b'{"form')
    with pytest.raises(GalleryError, match=r"000000000002\.json is damaged"):
        view_of(objects)


@pytest.mark.parametrize("later", [0, 1, 3])
@pytest.mark.parametrize("checkpoint", ["kept", "lost too"])
def test_a_gap_in_the_log_is_refused_by_readers_and_not_filled_by_writers(place, later, checkpoint):
    add(objects := create(place), random_vectors(2), identities="ab")
    with Job(objects) as behind:
        with Job(objects) as job:
            erase(job, Target(["a"]))
            lost = f"log/{job.head.version:012d}.json"
            for _ in range(later or checkpoint == "lost too"):  # with neither, nothing at all shows the loss
                job.publish(lambda _: Change())
        objects.delete(lost)
        if checkpoint == "lost too":
            objects.delete("log/checkpoint.json")
        with pytest.raises(GalleryError, match=f"{lost} is missing"):
            view_of(objects)
        with pytest.raises(GalleryError, match="is missing"):
            count_once(objects)
        if later:
            with pytest.raises(GalleryError, match="is missing"):
                behind.publish(lambda _: Change())
    assert objects.stat(lost) is None


def test_replaying_commits_together_is_replaying_them_one_by_one(place):
    objects = create(place)
    for first in range(0, 12, 2):
        add(objects, random_vectors(2, seed=first), first=first)
    remove(objects, ["/photos/1.jpg", "/photos/4.jpg"])
    with Job(objects) as job:
        assert compact(job, fan_in=2)
    latest, commits = Log(objects).require(), list(Log(objects).since(0))
    empty = Snapshot(recipe=latest.recipe)
    assert empty.after(commits) == reduce(Snapshot.after, ([commit] for commit in commits), empty) == latest
    assert latest.after([]) is latest


@pytest.mark.parametrize("field", ["id", "time"])
def test_a_commit_that_lacks_a_field_is_damaged(gallery, field):
    objects, key = create(gallery), "log/000000000001.json"
    stored = json.loads(objects.get(key))
    del stored[field]
    objects.put(key, json.dumps(stored).encode())
    with pytest.raises(GalleryError, match="damaged"):
        Log(objects).require()
