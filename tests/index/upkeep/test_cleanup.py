import itertools
import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from cachetools import LRUCache, cached
from PIL import Image

from benchmarks.synthetic import Faces, unit
from index.gallery import audit
from index.objects import folder
from index.search.searcher import Searcher
from index.sources.photo_files import stored_photo
from index.tables.compaction import merge
from index.tables.job import Job
from index.upkeep import examination, retention
from index.upkeep.duplicates import fold
from index.upkeep.retention import unseen_identities
from schemas.errors import GalleryError
from schemas.log import Change, Examined, Grouped
from schemas.summaries import CleanupSummary
from schemas.tables import Lead
from tests.command import contents, exported, hits, refusal, result, run
from tests.galleries import add, build, create, live, random_vectors, removal, remove, vector_file, view_of
from tests.photos import astronaut, encoded, portrait, save, scene
from workers.service import same_picture as likeness
from workers.service.same_picture import same_picture


def test_copies_take_one_place_and_another_takes_over_when_that_one_goes(photos):
    save(astronaut(), photos / "a/original.jpg")
    (photos / "a/resaved.jpg").write_bytes(encoded(astronaut(), quality=75))
    save(astronaut().resize((400, 400), Image.Resampling.LANCZOS), photos / "b/small.jpg")
    result("ingest", photos)
    result("reindex")
    assert result("cleanup")["duplicates_folded"] == 2
    assert [result("status")[name] for name in ("faces", "duplicate_faces")] == [9, 2]

    group = sorted(
        exported()[:3], key=lambda face: (-face["quality"], face["box"][0] - face["box"][2], face["face_id"])
    )
    assert [face["copy_of"] for face in group] == [None, group[0]["face_id"], group[0]["face_id"]]
    save(astronaut(), Path("probe.jpg").absolute())
    first, second, *_ = hits("probe.jpg")
    assert [first["photo"], *(copy["photo"] for copy in first["copies"])] == [face["photo"] for face in group]
    assert not second["match"]
    for face in group:
        assert [hit["face_id"] for hit in hits("probe.jpg", "--prefix", face["photo"])] == [face["face_id"]]

    for left in (2, 1):
        Path(group[2 - left]["photo"]).unlink()
        result("ingest", photos)
        first, second, *_ = hits("probe.jpg")
        assert (first["photo"], len(first["copies"] or ()), second["match"]) == (
            group[3 - left]["photo"],
            left - 1,
            False,
        )
    assert result("check")["ok"]


@pytest.mark.parametrize("ranges_a_round", [1024, 1])
@pytest.mark.parametrize("grouping", ["on", "off"])
def test_a_large_gallery_is_examined_through_its_index_in_bounded_parts(gallery, monkeypatch, ranges_a_round, grouping):
    monkeypatch.setenv("FACEDEX_GROUPING", grouping)
    objects, faces = create(gallery, 128), Faces(128)
    vectors = faces.block(0)[1]
    add(objects, vectors, identities=np.arange(len(vectors)) // 4)
    build(objects, shard_size=25_000)
    with Job(objects) as job:
        job.publish(
            lambda head: Change(examined=Examined(covers=head.next_serial), grouped=Grouped(covers=head.next_serial))
        )
    add(objects, unit(vectors[:20] + 0.1 * faces.strangers(20)), folder="/copies")
    typical = unit(vectors[400:440].reshape(10, 4, -1).sum(axis=1))
    add(objects, typical, identities=[f"{100 + person} again" for person in range(10)], folder="/again")
    monkeypatch.setattr("index.upkeep.examination._RANGES_A_ROUND", ranges_a_round)
    monkeypatch.setattr("index.upkeep.examination._LEADS_AT_ONCE", 10 * ranges_a_round)
    monkeypatch.setattr("index.people.grouping._MOST_FACES_AT_ONCE", 8)
    summary = result("cleanup")
    assert (summary["faces_examined"], summary["duplicates_folded"]) == (30, 20)
    assert result("status")["shards"] > 2
    assert sorted(pair["identities"] for pair in summary["same_person"]) == [
        [f"{n}", f"{n} again"] for n in range(100, 110)
    ]


def test_two_batches_of_one_ingest_can_meet_in_a_group(photos):
    for number in range(12):
        save(portrait(9), photos / f"copy-{number}.jpg")
    result("ingest", photos)
    assert result("cleanup")["duplicates_folded"] == 11
    for number in range(10):
        save(portrait(10 + number), photos / f"copy-{number}.jpg")
    result("ingest", photos)
    assert [result("status")[name] for name in ("faces", "duplicate_faces")] == [18, 1]
    assert result("check")["ok"]


def test_other_photos_neighbours_and_other_labels_are_no_duplicates(photos):
    for number in range(3, 11):
        save(portrait(1, number), photos / f"p1/{number}.jpg")
    save(scene((400, 200), (portrait(5), (32, 32)), (portrait(5), (224, 32))), photos / "twice.jpg")
    for number in (1, 2):  # the same face, and something else beside it
        save(
            scene((300, 200), (portrait(6), (32, 32)), (Image.new("L", (99, 99), 120 * number), (176, 32))),
            photos / f"{number}.jpg",
        )
    save(portrait(2, 1), photos / "someone else/1.jpg")
    result("ingest", photos, "--labels", "folders")
    assert result("cleanup")["duplicates_folded"] == 0


def test_a_photo_that_has_changed_since_its_ingest_is_no_proof_of_a_copy(photos, monkeypatch):
    monkeypatch.setattr("index.upkeep.duplicates.COPY_DISTANCE_ALONE", 0)  # so that only pixels can prove one
    save(astronaut(), photos / "original.jpg")
    (photos / "resaved.jpg").write_bytes(encoded(astronaut(), quality=60))
    result("ingest", photos)
    (photos / "resaved.jpg").write_bytes(encoded(astronaut(), quality=61))
    assert result("cleanup")["duplicates_folded"] == 0
    result("ingest", photos)
    assert result("cleanup")["duplicates_folded"] == 1


def test_each_shot_of_a_series_is_opened_once(photos, monkeypatch):
    for person, shot in itertools.product(range(5, 9), range(6)):
        beside = Image.new("L", (99, 99), 50 * shot)
        save(scene((300, 200), (portrait(person), (32, 32)), (beside, (176, 32))), photos / f"{person}-{shot}.jpg")
    result("ingest", photos)
    opened = []
    monkeypatch.setattr(
        likeness,
        "stored_photo",
        lambda view, photo, content: opened.append(photo) or stored_photo(view, photo, content),
    )
    monkeypatch.setattr(
        likeness, "_look_at", cached(LRUCache(6), likeness._look_at.cache_key)(likeness._look_at.__wrapped__)
    )
    assert result("cleanup")["duplicates_folded"] == 0
    assert len(opened) == len(set(opened)) >= 24


def test_erasing_or_naming_a_face_takes_its_copies_along(gallery):
    vectors = random_vectors(2)
    add(create(gallery), vectors[[0, 0, 1, 1]])
    assert result("cleanup")["duplicates_folded"] == 2
    faces = exported()
    assert result("label", "--face", faces[0]["face_id"], "--as", "a")["faces_labelled"] == 2
    assert result("erase", "--face", faces[3]["face_id"])["faces_erased"] == 2
    assert [face["identity"] for face in exported()] == ["a", "a"]


def test_a_dry_run_reports_the_real_run_and_changes_nothing(place, monkeypatch):
    monkeypatch.setenv("FACEDEX_GALLERY", place)
    objects, vectors = create(place), random_vectors(9)
    for first in range(0, 9, 3):
        add(objects, vectors[[first, first, first + 1]], first=first, identities="aab")
    build(objects)
    result("erase", "--photo", "/photos/2.jpg")
    before = sorted(objects.entries())
    rehearsed = result("cleanup", "--dry-run", "--grace", "0s")
    assert sorted(objects.entries()) == before
    real = result("cleanup", "--grace", "0s")
    assert rehearsed | {"dry_run": False, "seconds": 0} == real | {"seconds": 0}
    assert all(real[name] for name in ("duplicates_folded", "files_merged", "shards_rewritten", "files_deleted"))
    stored = {entry.key for entry in objects.entries("data/")}
    assert stored == {blob.name for blob in view_of(objects).snapshot.blobs}


def test_files_stay_for_the_grace_time_and_for_a_running_job(gallery):
    add(objects := create(gallery), random_vectors(4))
    reader = view_of(objects)
    remove(objects, ["/photos/0.jpg"])
    summary = result("cleanup")
    assert (summary["files_deleted"], summary["files_kept"] > 0) == (0, True)
    assert sum(map(len, reader.scan("faces", ["embedding"]))) == 4

    with Job(objects) as job:
        unfinished = removal(job, ["/photos/1.jpg"])
        remove(objects, ["/photos/2.jpg"])
        result("cleanup", "--grace", "0s")
        assert sum(map(len, job.view.scan("faces", ["embedding"]))) == 3
        assert job.commit([unfinished]) == [True]
    assert result("cleanup", "--grace", "0s")["files_kept"] == 0
    assert live(objects) == ["/photos/3.jpg"]


def test_a_silent_or_killed_job_is_revoked_before_its_files_go(gallery):
    add(objects := create(gallery), random_vectors(2))
    imports = "import os; from index.objects.opening import open_objects; from index.tables.job import Job"
    killed = f"{imports}; Job(open_objects({gallery!r})).__enter__(); os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], cwd=Path(__file__).parents[3], check=True)
    with Job(objects) as job:
        unfinished = removal(job, ["/photos/1.jpg"])
        objects.put(f"leases/{job.id}.json", json.dumps({"version": 2, "expires": time.time() - 1}).encode())
        summary = result("cleanup")
        assert (summary["jobs_revoked"], summary["files_deleted"]) == (2, 1)
        with pytest.raises(GalleryError, match="revoked"):
            job.commit([unfinished])
    assert len(live(objects)) == 2


def test_only_identities_that_were_neither_enrolled_nor_matched_are_unseen(gallery):
    vectors = random_vectors(4, 64)
    add(objects := create(gallery, 64), vectors[:3], identities=["matched", "unseen", "enrolled"])
    cutoff = time.time() + 0.01
    time.sleep(1)
    add(objects, vectors[3:], first=3, identities=["enrolled"])
    np.save("probe.npy", vectors[:1])
    result("search", "--vectors", "probe.npy")
    view = view_of(objects)
    assert unseen_identities(view, timedelta(seconds=time.time() - cutoff)).identities == ["unseen"]
    assert [result("cleanup", *flags)["identities_removed"] for flags in ([], ["--unseen-for", "1d"])] == [0, 0]
    assert result("cleanup", "--unseen-for", "0s")["identities_removed"] == 3
    assert "365d" in refusal("cleanup", "--unseen-for", "365", status=2)


@pytest.mark.parametrize("how", ["face", "rename", "import"])
def test_labelling_counts_as_seeing(gallery, how):
    vectors = random_vectors(2, 64)
    add(objects := create(gallery, 64), vectors, identities=["old", "unseen"])
    cutoff = time.time() + 0.01
    time.sleep(0.5)
    if how == "import":
        add(objects, vectors[:1], identities=["new"])
    else:
        result(
            "label", *(["--face", exported()[0]["face_id"]] if how == "face" else ["--identity", "old"]), "--as", "new"
        )
    assert unseen_identities(view_of(objects), timedelta(seconds=time.time() - cutoff)).identities == ["unseen"]


def test_someone_who_is_labelled_while_retention_runs_is_spared(gallery, monkeypatch):
    def meanwhile(*arguments, real=retention.unseen_identities):
        unseen = real(*arguments)
        result("label", "--face", exported()[2]["face_id"], "--as", "a")
        return unseen

    add(objects := create(gallery, 64), random_vectors(2, 64), identities="ab")
    add(objects, random_vectors(1, 64, seed=1), first=2)
    monkeypatch.setattr(retention, "unseen_identities", meanwhile)
    assert result("cleanup", "--unseen-for", "0s")["identities_removed"] == 1
    assert live(objects, column="identity") == ["a", "a"]


def test_retention_that_would_erase_a_large_share_stops_and_says_so(gallery):
    add(objects := create(gallery, 64), random_vectors(30, 64), identities=range(30))
    result("erase", "--identity", "0")
    outcome = run("cleanup", "--unseen-for", "0s", "--grace", "0s", "--json")
    summary = json.loads(outcome.out)
    assert (outcome.status, "29 of 29" in outcome.errors, "--yes" in outcome.errors) == (1, True, True)
    assert (summary["identities_removed"], summary["erasures_purged"], len(live(objects))) == (0, True, 29)
    assert result("cleanup", "--unseen-for", "0s", "--yes")["identities_removed"] == 29


def test_thousands_of_equal_vectors_are_folded_without_searching_for_each_and_a_hit_lists_few(gallery, monkeypatch):
    vectors = unit(np.repeat(random_vectors(2, 64), 1500, axis=0) + 0.01 * random_vectors(3000, 64, seed=1))
    add(create(gallery, 64), vectors)
    searched, real = [], Searcher.nearest
    monkeypatch.setattr(
        Searcher, "nearest", lambda self, asked, *rest: searched.extend(asked) or real(self, asked, *rest)
    )
    assert result("cleanup")["duplicates_folded"] == 2998
    assert len(searched) < 200

    np.save("probe.npy", vectors[:1])
    for flags in ([], ["--prefix", "/photos/1499.jpg"]):
        hit = result("search", "--vectors", "probe.npy", *flags)["results"][0]["faces"][0]["hits"][0]
        assert (hit["copy_count"], len(hit["copies"])) == (1499, 100)
    assert hit["photo"] == "/photos/1499.jpg"


def test_the_audit_log_is_merged_without_losing_or_doubling_a_row(gallery):
    log = audit.AuditLog(objects := create(gallery))
    for number in range(3):
        log.record("key", "route", [f"face {number}"])
        log.flush()
    (first, *_) = Path(gallery).glob("audit/*/*")
    os.link(first, first.with_name("left-by-a-killed-merge.parquet"))
    assert audit.merge_audit(objects) == 4
    (merged,) = Path(gallery).glob("audit/*/*")
    assert pq.read_table(merged)["faces"].to_pylist() == [["face 0"], ["face 1"], ["face 2"]]


@pytest.mark.parametrize(("damage", "verdict"), [("delete", "missing"), ("cut", "bytes"), ("flip", "altered")])
@pytest.mark.parametrize(("kind", "remedy"), [("vectors", "reindex --full"), ("faces.parquet", "backup")])
def test_check_finds_damage_and_says_how_to_recover(gallery, damage, verdict, kind, remedy):
    add(objects := create(gallery), random_vectors(9))
    build(objects)
    (path,) = Path(gallery).rglob(f"*.{kind}")
    data = path.read_bytes()
    path.unlink() if damage == "delete" else path.write_bytes(
        data[:-1] if damage == "cut" else data[:30] + b"?" + data[31:]
    )
    outcome = run("check", "--json")
    (problem,) = json.loads(outcome.out)["problems"]
    assert (outcome.status, path.name in problem, verdict in problem, remedy in problem) == (1, True, True, True)
    if kind == "vectors":
        result("reindex", "--full")
        assert result("check")["ok"]


def test_check_finds_a_gap_in_the_log(gallery):
    objects = create(gallery)
    for first in range(3):
        add(objects, random_vectors(1, seed=first), first=first)
    Path(gallery, "log/000000000003.json").unlink()
    assert "000000000003.json is missing" in run("check").out


def test_a_full_disk_is_a_clear_error_and_leaves_the_last_snapshot_whole(gallery, tmp_path, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    add(create(gallery), random_vectors(3))
    before = contents(gallery)
    with monkeypatch.context() as patch:
        real = folder._flush
        patch.setattr(
            folder, "_flush", lambda path: full(path) if "/data/" in str(path) and path.is_file() else real(path)
        )
        assert "No space left" in refusal("import", vector_file(tmp_path / "more.parquet", random_vectors(3), first=3))
    assert contents(gallery) == before


def test_imported_faces_fold_by_their_vectors_alone_and_spent_leads_leave_no_tombstones(gallery, monkeypatch):
    objects, faces = create(gallery, 128), Faces(128)
    vectors = faces.strangers(3000)
    noise = unit(random_vectors(40, 128))
    add(objects, vectors)
    add(objects, unit(vectors[:20] + 0.4 * noise[:20]), folder="/next shot")
    add(objects, unit(vectors[20:40] + 0.1 * noise[20:]), folder="/copies")
    result("group")
    assert live(objects, "leads", "kind").count(Lead.COPY) == 40
    compared = []
    monkeypatch.setattr(examination, "fold", lambda pairs, *rest: compared.append(len(pairs)) or fold(pairs, *rest))
    spent, summary = set(live(objects, "leads", "serial")), CleanupSummary()
    with Job(objects) as job:
        examination.examine(job, map, same_picture, summary)
    assert (summary.duplicates_folded, sum(compared)) == (20, 20)
    assert Lead.COPY not in live(objects, "leads", "kind")
    assert spent.isdisjoint(view_of(objects).dead.tolist())


def test_leads_that_come_and_are_merged_in_during_an_examination_stay_for_the_next(gallery, monkeypatch):
    def interrupted(view):
        found = open_leads(view)
        add(objects, vectors[20:30], folder="/later")
        result("group")
        with Job(objects) as other:
            assert merge(other, other.head.table("leads"))
        return found

    objects, open_leads = create(gallery, 128), examination._open_leads
    add(objects, vectors := random_vectors(100, 128))
    add(objects, vectors[:20], folder="/copies")
    result("group")
    with monkeypatch.context() as patch, Job(objects) as job:
        patch.setattr(examination, "_open_leads", interrupted)
        examination.examine(job, map, same_picture, summary := CleanupSummary())
    assert (summary.duplicates_folded, result("cleanup")["duplicates_folded"]) == (20, 10)
