import os
import shutil

import pytest

from index.store import sources
from tests.command import exported, hits, identities, result, run
from tests.photos import encoded, folder_of_people, portrait, save


def test_a_deleted_photo_leaves_the_answers_and_comes_back_with_its_label(photos):
    face = exported()[0]
    result("label", "--face", face["face_id"], "--as", "Ana")
    result("reindex")
    shutil.move(photos / "p1/1.jpg", "kept.jpg")
    assert result("ingest", photos)["photos_deleted"] == 1
    assert face["face_id"] not in [hit["face_id"] for hit in hits("kept.jpg")]
    assert result("cleanup", "--grace", "0s")["deleted_photos_expired"] == 0
    assert [result("status")[name] for name in ("photos", "deleted_photos", "identities")] == [5, 1, 3]

    shutil.move("kept.jpg", photos / "p1/1.jpg")
    assert result("ingest", photos, "--labels", "folders")["photos_embedded"] == 0
    assert exported()[0] == face | {"identity": "Ana"}
    assert result("status")["deleted_photos"] == 0


def test_a_deleted_photo_is_forgotten_after_its_recovery_time(photos, monkeypatch):
    shutil.move(photos / "p1/1.jpg", "kept.jpg")
    result("ingest", photos)
    monkeypatch.setenv("FACEDEX_RECOVERY", "0s")
    assert result("cleanup")["deleted_photos_expired"] == 1
    shutil.move("kept.jpg", photos / "p1/1.jpg")
    assert result("ingest", photos)["photos_embedded"] == 1
    assert identities()[0] == ("p1/1.jpg", None)


@pytest.mark.parametrize("order", ["together", "new name first", "old name first"])
def test_labels_follow_a_photo_across_a_rename(photos, order):
    result("label", "--face", exported()[0]["face_id"], "--as", "Ana")
    shutil.copytree(photos / "p1", "kept")
    steps = [lambda: shutil.copytree("kept", photos / "moved"), lambda: shutil.rmtree(photos / "p1")]
    for step in steps[:: -1 if order == "old name first" else 1]:
        step()
        if order != "together":
            result("ingest", photos)
    result("ingest", photos)
    assert identities()[:3] == [("moved/1.jpg", "Ana"), ("moved/2.jpg", "p1"), ("p2/1.jpg", "p2")]


def test_a_half_copied_file_costs_no_label(photos):
    result("label", "--face", exported()[0]["face_id"], "--as", "Ana")
    edited = encoded(portrait(1, 1), comment=b"a caption")
    (photos / "p1/1.jpg").write_bytes(edited[:900])
    assert result("ingest", photos)["photos_failed"] == 1
    (photos / "p1/1.jpg").write_bytes(edited)
    result("ingest", photos)
    assert identities()[0] == ("p1/1.jpg", "Ana")


def test_a_listing_that_lacks_too_much_removes_nothing_unless_told_to(photos):
    for number in range(25):
        (photos / f"empty-{number}.jpg").touch()
    result("ingest", photos)
    for path in [*photos.glob("empty-*"), photos / "p1/1.jpg"]:
        path.unlink()
    outcome = run("ingest", photos)
    assert "over a fifth" in outcome.out
    assert "--allow-deletions" in outcome.errors
    assert result("status")["photos"] == 31
    assert result("ingest", photos, "--allow-deletions")["photos_deleted"] == 26


def test_an_empty_or_broken_listing_removes_nothing(photos, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("/p2"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    (photos / "p1/1.jpg").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(sources.os, "scandir", scandir)
        assert "could not be listed" in result("ingest", photos)["deletions_withheld"]
    shutil.rmtree(photos)
    photos.mkdir()
    assert "empty" in result("ingest", photos)["deletions_withheld"]
    assert result("status")["faces"] == 6


def test_one_source_never_touches_the_photos_of_another(photos, tmp_path):
    result("ingest", folder_of_people(tmp_path / "photos-2", 1, 1))
    result("ingest", save(portrait(9), photos / ".hidden/a.jpg").parent)
    assert result("ingest", photos, "--allow-deletions")["photos_deleted"] == 0
    assert result("status")["faces"] == 8


def test_identical_files_are_embedded_once(photos):
    save(portrait(9), photos / "a.jpg")
    for name, original in (("b.jpg", "a.jpg"), ("c.jpg", "p1/1.jpg")):
        shutil.copy(photos / original, photos / name)
    summary = result("ingest", photos)
    assert (summary["photos_processed"], summary["photos_embedded"], summary["faces_accepted"]) == (3, 1, 3)
    a, b, c, original, *_ = exported()
    assert (a["embedding"], c["embedding"]) == (b["embedding"], original["embedding"])
    assert len({face["face_id"] for face in exported()}) == 9
