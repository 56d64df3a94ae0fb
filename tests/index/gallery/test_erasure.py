import shutil
import time
from datetime import timedelta
from pathlib import Path

import boto3
import pytest

from benchmarks.synthetic import Faces
from index.build.release import build_release
from index.gallery.erasure import Target, erase
from index.objects.opening import open_objects
from index.search.shard import OpenShard
from index.tables.job import Job
from index.upkeep.retention import erase_unseen
from schemas.summaries import CleanupSummary
from tests import servers
from tests.command import contents, exported, hits, identities, refusal, result
from tests.galleries import NAME, add, build, create, random_vectors, searcher, traces, vector_file, view_of
from tests.photos import encoded, folder_of_people, portrait, save, scene


def test_after_cleanup_no_file_holds_an_erased_person(no_ray, tmp_path, gallery):
    """She is also in a replaced photo, a deleted one, a copy, a photo without a face, and an alias."""
    photos = folder_of_people(tmp_path / "photos", 2, 1)
    for number in (1, 2, 3):
        save(portrait(7, number), photos / NAME / f"{number}.jpg")
    save(portrait(7, 5), photos / "nickname/1.jpg")
    save(scene((99, 99)), photos / NAME / "wall.jpg")
    (photos / NAME / "empty.jpg").touch()
    shutil.copy(photos / NAME / "1.jpg", photos / "copy.jpg")
    result("ingest", photos, "--model", "dlib", "--labels", "folders")
    result("label", "--identity", "nickname", "--as", NAME)
    vectors = [face["embedding"] for face in exported() if face["identity"] == NAME]
    result("reindex")
    save(portrait(7, 4), photos / NAME / "2.jpg")
    (photos / NAME / "3.jpg").unlink()
    result("ingest", photos)
    vectors += [face["embedding"] for face in exported() if face["identity"] == NAME]
    assert hits(photos / "copy.jpg")[0]["match"]
    source = contents(photos)

    receipt = result("erase", "--identity", NAME)
    assert (receipt["faces_erased"], receipt["purged"], len(receipt["source_photos"])) == (5, False, 6)
    assert receipt["identities"] == [NAME]
    assert sorted(hit["identity"] for hit in hits(photos / "copy.jpg")) == ["p1", "p2"]
    assert not result("cleanup")["erasures_purged"]
    assert not result("status")["erasures_purged"]
    assert traces(contents(gallery), vectors)
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    assert traces(contents(gallery), vectors) == []

    assert result("ingest", photos, "--labels", "folders")["photos_processed"] == 0
    assert traces(contents(gallery), vectors) == []
    assert result("status")["erasures_purged"]
    assert result("check")["ok"]
    assert contents(photos) == source


def test_a_versioned_bucket_and_the_cache_keep_nothing_either(moto, new_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEDEX_CACHE", str(cache := tmp_path / "cache"))
    bucket, client = new_bucket(moto), boto3.Session().client("s3")
    client.put_bucket_versioning(Bucket=bucket[5:], VersioningConfiguration={"Status": "Enabled"})
    client.create_multipart_upload(Bucket=bucket[5:], Key="data/killed/half.vectors")
    monkeypatch.setenv("FACEDEX_GALLERY", bucket)
    vectors = random_vectors(4)
    add(objects := create(bucket), vectors, identities=[NAME, NAME, "a", "b"])
    build(objects)
    searcher(objects)

    def everything():
        versions = client.list_object_versions(Bucket=bucket[5:])["Versions"]
        read = (client.get_object(Bucket=bucket[5:], Key=v["Key"], VersionId=v["VersionId"]) for v in versions)
        return {**dict(enumerate(each["Body"].read() for each in read)), **contents(cache / "shards")}

    assert any(isinstance(key, Path) for key in traces(everything(), vectors[:2]))
    with Job(objects) as job:
        erase(job, Target([NAME]))
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    assert traces(everything(), vectors[:2]) == []
    assert "Uploads" not in client.list_multipart_uploads(Bucket=bucket[5:])
    assert result("check")["ok"]


def test_the_codes_go_too(gallery, cache, monkeypatch):
    monkeypatch.setattr("index.search.sizing.EXACT_BELOW", 1000)
    people, vectors = Faces(64).block(0, 8000)
    add(objects := create(gallery, 64), vectors, identities=people)
    build(objects, shard_size=4000)
    result("erase", "--photo", "/photos/5.jpg")
    assert result("cleanup", "--grace", "0s")["shards_rewritten"] == 1
    assert sum(OpenShard(objects, shard, 64).size for shard in view_of(objects).snapshot.release.shards) == 7999
    assert len(list(Path(gallery).rglob("*.codes"))) == 2
    assert traces(contents(gallery), vectors[5:6]) == []


def test_an_erased_face_stays_out_under_any_name_and_its_neighbour_stays_in(photos):
    pair = scene((500, 300), (portrait(5), (5, 5)), (portrait(4), (204, 94)))
    save(pair, photos / "p4/pair.jpg")
    result("ingest", photos, "--labels", "folders")
    receipt = result("erase", "--identity", "p4")
    assert receipt["photos_still_listed"] == [str(photos / "p4/pair.jpg")]
    result("erase", "--photo", "photos/p1/1.jpg")
    result("cleanup", "--grace", "0s")
    assert result("ingest", photos, "--labels", "folders")["photos_relabelled"] == 0

    shutil.copy(photos / "p4/pair.jpg", photos / "p4/again.jpg")
    (photos / "p4/pair.jpg").write_bytes(encoded(pair, comment=b"a caption"))
    (photos / "p1/1.jpg").rename(photos / "p1/renamed.jpg")
    assert result("ingest", photos, "--labels", "folders", "--min-face", 30)["faces_erased_before"] == 2
    assert [each for each in identities() if each[0][:2] in ("p1", "p4")] == [
        ("p1/2.jpg", "p1"),
        ("p4/again.jpg", None),
        ("p4/pair.jpg", None),
    ]
    assert not any(hit["match"] for hit in hits(save(portrait(4), Path("probe.jpg").absolute())))


def test_erasing_the_copies_that_another_identity_has_needs_a_yes(photos, gallery):
    shutil.copy(photos / "p1/1.jpg", photos / "p2/misfiled.jpg")
    result("ingest", photos, "--labels", "folders")
    before = identities()
    for flags in (["--identity", "p1"], ["--photo", photos / "p1/1.jpg"], ["--face", exported()[0]["face_id"]]):
        message = refusal("erase", *flags)
        assert ("'p2'" in message, "misfiled.jpg" in message, "--yes" in message) == (True, True, True)
    with servers.query_worker() as (client, _):
        assert servers.problem(client.delete("/v1/identities/p1"))[0] == 409
        assert identities() == before
        assert client.delete("/v1/identities/p1?force=true").json()["identities"] == ["p1", "p2"]


def test_retention_spares_the_photos_that_someone_who_was_seen_has_too(photos, gallery):
    shutil.copy(photos / "p1/1.jpg", photos / "p2/misfiled.jpg")
    cutoff = time.time()
    time.sleep(0.2)
    result("ingest", photos, "--labels", "folders")
    with Job(open_objects(gallery)) as job:
        erase_unseen(job, map, timedelta(seconds=time.time() - cutoff), False, summary := CleanupSummary())
    removed, withheld = summary.identities_removed, summary.retention_withheld
    assert (removed, withheld.startswith("1 unseen")) == (1, True)
    assert {name for _, name in identities()} == {"p1", "p2"}


def test_an_erased_vector_cannot_be_imported_again(tmp_path):
    vectors = random_vectors(3)
    result("import", vector_file(tmp_path / "a.parquet", vectors, identities="abc"))
    result("erase", "--identity", "b")
    summary = result("import", vector_file(tmp_path / "b.parquet", vectors, folder="/elsewhere"))
    assert (summary["faces_accepted"], summary["faces_erased_before"]) == (2, 1)


def test_the_receipt_shows_unlabelled_appearances_and_like_needs_a_yes(photos):
    save(portrait(2, 3), photos / "party.jpg")
    result("ingest", photos)
    assert [hit["photo"] for hit in result("erase", "--identity", "p2")["likely_appearances"]] == [
        str(photos / "party.jpg")
    ]

    (photos / "p3/2.jpg").rename("probe.jpg")
    result("ingest", photos)
    listed = result("erase", "--like", "probe.jpg")
    assert (listed["faces_erased"], [hit["identity"] for hit in listed["likely_appearances"]]) == (0, ["p3", "p3"])
    assert result("status")["faces"] == 4
    assert result("erase", "--like", "probe.jpg", "--yes")["faces_erased"] == 2
    assert [result("status")[name] for name in ("faces", "deleted_photos")] == [3, 0]


@pytest.mark.parametrize("flag", ["--identity", "--photo", "--face"])
def test_erasing_what_is_not_there_is_an_error(gallery, flag):
    add(create(gallery), random_vectors(2))
    assert "nothing was erased" in refusal("erase", flag, "nobody")
    assert "one of" in refusal("erase", flag, "a", "--like", "b", status=2)


def test_a_reindex_that_was_already_running_cannot_bring_a_face_back(gallery):
    vectors = random_vectors(4)
    add(objects := create(gallery), vectors, identities=[NAME, "a", "b", "c"])
    with Job(objects) as slow:
        result("erase", "--identity", NAME)
        assert not result("cleanup", "--grace", "0s")["erasures_purged"]
        build_release(slow, map)
    assert sorted(hit.identity for hit in searcher(objects).search(vectors[:1], 9, 0.01)[0].hits) == ["a", "b", "c"]
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    assert traces(contents(gallery), vectors[:1]) == []


def test_an_ingest_that_was_already_running_cannot_either(photos, gallery, monkeypatch):
    def overtaken(job, segments, real=Job.commit):
        monkeypatch.setattr(Job, "commit", real)
        with Job(open_objects(gallery)) as other:
            erase(other, Target(["p1"]))
        return real(job, segments)

    shutil.copy(photos / "p1/1.jpg", photos / "copy.jpg")
    monkeypatch.setattr(Job, "commit", overtaken)
    result("ingest", photos)
    assert [name for _, name in identities()] == ["p2", "p2", "p3", "p3"]
