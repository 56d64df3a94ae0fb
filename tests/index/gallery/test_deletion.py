import os
import shutil

import boto3
import pytest

from flows.events import ingest_events
from index.objects.opening import open_objects
from index.parallel import in_parts
from index.sources import source as sources
from index.sources.pending import Pending
from index.tables.job import Job
from schemas.settings import Settings
from tests.command import exported, hits, identities, refusal, result, run
from tests.photos import encoded, folder_of_people, portrait, save, scene


def test_a_deleted_photo_leaves_the_answers_and_comes_back_with_its_label(photos):
    face = exported()[0]
    result("label", "--face", face["face_id"], "--as", "Ana")
    face = exported()[0]
    result("reindex")
    shutil.move(photos / "p1/1.jpg", "kept.jpg")
    assert result("ingest", photos)["photos_deleted"] == 1
    assert face["face_id"] not in [hit["face_id"] for hit in hits("kept.jpg")]
    assert result("cleanup", "--grace", "0s")["deleted_photos_expired"] == 0
    assert [result("status")[name] for name in ("photos", "deleted_photos", "identities")] == [5, 1, 3]

    shutil.move("kept.jpg", photos / "p1/1.jpg")
    assert result("ingest", photos, "--labels", "folders")["photos_embedded"] == 0
    assert exported()[0] == face | {"identity": "Ana", "person_name": "Ana"}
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


def test_an_empty_listing_removes_nothing(photos):
    shutil.rmtree(photos)
    photos.mkdir()
    assert "empty" in result("ingest", photos)["deletions_withheld"]
    assert result("status")["faces"] == 6


@pytest.mark.parametrize("flags", [[], ["--allow-deletions"]])
def test_a_folder_that_cannot_be_listed_withholds_only_what_lies_under_it(photos, monkeypatch, flags):
    def scandir(path, real=os.scandir):
        if str(path).endswith(("/p2", "/lost+found")):
            raise PermissionError(13, "Permission denied")
        return real(path)

    save(portrait(9), photos / "p22/1.jpg")
    result("ingest", photos)
    (photos / "lost+found").mkdir()
    for photo in ("p1/1.jpg", "p22/1.jpg", "p2/1.jpg"):
        (photos / photo).unlink()
    monkeypatch.setattr(sources.os, "scandir", scandir)
    summary = result("ingest", photos, *flags)
    assert (summary["photos_deleted"], summary["deletions_withheld"][:10]) == (2, "2 photo(s)")
    assert [photo for photo, _ in identities()] == ["p1/2.jpg", "p2/1.jpg", "p2/2.jpg", "p3/1.jpg", "p3/2.jpg"]


def test_a_link_to_itself_is_only_skipped(photos):
    (photos / "p1/1.jpg").unlink()
    for link in ("loop", "p2/loop", "p1/1.jpg"):
        (photos / link).symlink_to(photos / link)
    summary = result("ingest", photos)
    assert [summary[name] for name in ("photos_seen", "photos_deleted", "deletions_withheld")] == [5, 1, None]


@pytest.mark.parametrize("link_left", [False, True])
def test_moving_the_archive_changes_the_paths_and_nothing_else(photos, tmp_path, link_left):
    save(scene((99, 99)), photos / "wall.jpg")
    result("ingest", photos)
    result("label", "--face", exported()[0]["face_id"], "--as", "Ana")
    before = identities()
    new = photos.rename(tmp_path / "new")
    assert result("status")["vanished_sources"] == [str(photos)]
    if link_left:
        photos.symlink_to(new)
    summary = result("ingest", new)
    assert (summary["photos_moved"], summary["photos_embedded"], identities()) == (7, 0, before)
    assert all(photo["photo"].startswith(f"{new}/") for photo in exported("--photos"))
    assert [result("status")[name] for name in ("photos", "vanished_sources")] == [7, []]


def test_a_copy_of_the_archive_is_no_move_and_the_old_one_can_be_dropped_once_it_is_gone(photos, tmp_path):
    assert result("ingest", shutil.copytree(photos, tmp_path / "new"))["photos_moved"] == 0
    shutil.rmtree(photos)
    assert "--allow-deletions" in run("status").errors
    assert "does not exist" in refusal("ingest", photos)
    assert "does not exist" in refusal("ingest", tmp_path / "typo", "--allow-deletions")
    assert result("ingest", photos, "--allow-deletions")["photos_deleted"] == 6
    assert [result("status")[name] for name in ("faces", "identities", "vanished_sources")] == [6, 3, []]


def test_a_bucket_that_is_gone_is_named_and_can_be_dropped(no_ray, moto, new_bucket, monkeypatch):
    source = open_objects(new_bucket(moto))
    monkeypatch.setenv("FACEDEX_GALLERY", new_bucket(moto))
    source.put("in/1.jpg", encoded(portrait(1)))
    result("ingest", f"{source.uri}/in", "--model", "dlib")
    source.delete("in/1.jpg")
    boto3.Session().client("s3").delete_bucket(Bucket=source.name)
    assert result("status")["vanished_sources"] == [source.uri]
    assert result("ingest", f"{source.uri}/in", "--allow-deletions")["photos_deleted"] == 1


def test_moving_most_of_a_source_within_it_is_no_suspect_deletion(photos):
    for number in range(25):
        save(scene((30, 30 + number)), photos / f"old/{number}.jpg")
    result("ingest", photos)
    (photos / "old").rename(photos / "new")
    (photos / "p1/1.jpg").unlink()
    summary = result("ingest", photos)
    assert [summary[name] for name in ("photos_moved", "photos_deleted", "deletions_withheld")] == [25, 26, None]


@pytest.mark.parametrize("left", [0, 1])
def test_events_cannot_empty_a_gallery_either(no_ray, tmp_path, left):
    photos = folder_of_people(tmp_path / "photos", 8, 5)
    result("ingest", photos, "--model", "dlib")
    gone = sorted(map(str, photos.rglob("*.jpg")))[left:]
    for photo in gone:
        os.unlink(photo)
    summaries = [ingest_events(str(photos), Settings.load(), photos=part) for part in in_parts(gone, 8)]
    assert summaries[-1].deletions_withheld
    assert result("status")["faces"] == (24 if left else 40)


def test_an_ingest_that_loses_a_race_looks_again_at_those_photos_only(photos, monkeypatch):
    def overtaken(job, segments, real=Job.commit):
        monkeypatch.setattr(Job, "commit", real)
        result("label", "--face", exported()[0]["face_id"], "--as", "Ana")
        return real(job, segments)

    (photos / "p1/1.jpg").write_bytes(encoded(portrait(1, 1), quality=80))
    (photos / "p3/2.jpg").unlink()
    listings, real = [], Pending.__init__
    monkeypatch.setattr(Pending, "__init__", lambda self, *given: listings.append(given[3]) or real(self, *given))
    monkeypatch.setattr(Job, "commit", overtaken)
    summary = result("ingest", photos)
    assert listings == [None, [str(photos / "p1/1.jpg")]]
    assert (summary["photos_processed"], summary["photos_deleted"], identities()[0][1]) == (1, 1, "Ana")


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
