"""Here every file counts as large, so that small galleries get manifests."""

import pickle
from pathlib import Path

import pytest

from index.log import manifests
from index.log.commits import Log
from index.objects.folder import Folder
from index.tables.compaction import merge
from index.tables.job import Job
from index.tables.keys import keys_of
from schemas.errors import GalleryError
from schemas.log import Change
from tests.command import refusal, result, run
from tests.galleries import add, build, create, live, random_vectors, remove, view_of


@pytest.fixture(autouse=True)
def _sealed_early(monkeypatch):
    monkeypatch.setattr(manifests, "FULL_FILE", 1)
    monkeypatch.setattr(manifests, "_MOST_UNSEALED", 4)
    monkeypatch.setattr(manifests, "_FILES_A_MANIFEST", 8)
    monkeypatch.setattr("index.tables.view._CLOSE_SERIALS", 4)


def filled(uri):
    objects = create(uri)
    for part in range(39):
        add(objects, random_vectors(3, seed=part), first=3 * part, identities=[part] * 3)
    return objects


def test_a_gallery_with_manifests_is_edited_merged_and_cleaned_like_any_other(place, monkeypatch):
    monkeypatch.setenv("FACEDEX_GALLERY", place)
    objects = filled(place)
    snapshot = view_of(objects).snapshot
    assert (snapshot.listed, len(snapshot.files), snapshot.rows("faces")) == ((), 3 * 39, 117)
    with Job(objects) as job:
        assert merge(job, job.head.table("faces")[5:20])
    assert len(view_of(objects).snapshot.dropped) == 15
    for number in range(8):
        remove(objects, [f"/photos/{10 * number}.jpg"])
    expected = sorted(f"/photos/{row}.jpg" for row in range(117) if row % 10 or row > 70)
    view = pickle.loads(pickle.dumps(view_of(objects)))
    assert (view.snapshot.dropped, len(view.snapshot.table("faces"))) == (frozenset(), 25)
    assert live(objects) == expected
    assert sorted(view.of_identities(["3"])["photo"].to_pylist()) == ["/photos/11.jpg", "/photos/9.jpg"]
    assert result("check")["ok"]
    result("cleanup", "--grace", "0s")
    assert (live(objects), result("check")["ok"]) == (expected, True)
    assert {entry.key for entry in objects.entries("data/")} == {blob.name for blob in view_of(objects).snapshot.blobs}


def test_opening_and_committing_read_no_manifest_and_finding_faces_reads_few(gallery, monkeypatch):
    objects, read, real = filled(gallery), [], Folder.get
    build(objects)
    manifests._read.cache_clear()
    monkeypatch.setattr(Folder, "get", lambda folder, key: read.append(key) or real(folder, key))
    with Job(objects) as job:
        job.publish(lambda _: Change())
        assert job.head.tail == 0
        assert not [key for key in read if key.startswith("manifests/")]
        photos = job.view.lookup("photos", keys_of(["/photos/40.jpg"]))
        read.clear()
        assert job.view.faces_of(photos, "faces")["photo"].to_pylist() == ["/photos/40.jpg"]
    assert len(read) <= 2 < sum(manifest.table == "faces" for manifest in job.head.manifests)


def test_a_damaged_manifest_is_an_error_and_is_made_again_from_the_commits(gallery):
    objects = filled(gallery)
    for path in Path(gallery, "manifests").iterdir():
        path.write_text("[]")
    manifests._read.cache_clear()
    with pytest.raises(GalleryError, match=r"Delete log/checkpoint\.json"):
        live(objects)
    assert run("check").status == 1
    Path(gallery, "log/checkpoint.json").unlink()
    for part in range(8):
        add(objects, random_vectors(1, seed=100 + part), first=1000 + part)
    assert view_of(objects).snapshot.manifests
    assert (len(live(objects)), result("check")["ok"]) == (125, True)


def test_a_long_log_in_a_folder_is_not_listed_and_still_shows_a_gap(gallery, monkeypatch):
    monkeypatch.setattr("index.log.commits._LONG_LOG", 8)
    objects = filled(gallery)
    for part in range(3):
        add(objects, random_vectors(1, seed=100 + part), first=1000 + part)
    monkeypatch.setattr(Folder, "keys_after", None)
    assert Log(objects).require().version == 43
    Path(gallery, "log/000000000042.json").unlink()
    assert "000000000042.json is missing" in refusal("status")
