"""Damaged files, full disks, and jobs that overtake each other: none may lose a face or report a false success."""

import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from benchmarks.synthetic import Faces
from index.build.release import build_release
from index.tables.job import Job
from index.upkeep import checking, purge
from tests import servers
from tests.command import exported, refusal, result
from tests.galleries import add, build, create, live, random_vectors, remove, searcher, view_of

PEOPLE, VECTORS = Faces(64).block(0, 3000)


@pytest.fixture
def indexed(gallery, monkeypatch):
    monkeypatch.setattr("index.search.sizing.EXACT_BELOW", 1000)
    add(objects := create(gallery, 64), VECTORS, identities=PEOPLE)
    assert build(objects).index == "ivf-pq"
    return objects


def overwrite(path, byte=b"\0"):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(byte * (path.stat().st_size // 4))


def find_themselves(objects, rows):
    hits = (each.hits[0].photo for each in searcher(objects).search(VECTORS[rows], 1, 0.01))
    return list(hits) == [f"/photos/{row}.jpg" for row in rows]


@pytest.mark.parametrize("kind", ["vectors", "codes", "rows", "training"])
def test_a_purge_repairs_a_damaged_shard_from_the_tables(indexed, gallery, kind):
    result("erase", "--identity", "0")
    overwrite(next(Path(gallery).rglob(f"*.{kind}")))
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    assert result("check")["ok"]
    assert find_themselves(indexed, range(4, 3000))


def test_a_damaged_table_is_not_copied(gallery):
    add(objects := create(gallery), random_vectors(4), identities="abcd")
    result("erase", "--identity", "a")
    (path,) = Path(gallery).rglob("*.faces.parquet")
    path.write_bytes(path.read_bytes().replace(b"parquet-cpp", b"parquet-ccc"))  # no checksum of Parquet's covers this
    assert "altered. Restore it" in refusal("cleanup", "--grace", "0s")
    assert path.name in {Path(blob.name).name for blob in view_of(objects).snapshot.blobs}


def test_a_damaged_shard_that_a_killed_build_left_is_not_reused(indexed, gallery):
    def dying(function, tasks):
        for task in tasks:
            yield function(task)
            if function.__name__ == "fill":
                raise KeyboardInterrupt

    before = set(Path(gallery).rglob("*.vectors"))
    with pytest.raises(KeyboardInterrupt):
        build(indexed, dying, full=True, shard_size=1500)
    for path in set(Path(gallery).rglob("*.vectors")) - before:
        overwrite(path)
    assert build(indexed, full=True, shard_size=1500).shards_reused == 0
    assert result("check")["ok"]


def test_a_search_that_meets_zeroed_vectors_fails(indexed, gallery):
    overwrite(next(Path(gallery).rglob("*.vectors")))
    np.save("probes.npy", VECTORS[1200:1210])
    assert "reindex --full" in refusal("search", "--vectors", "probes.npy")


def test_a_query_worker_notices_damage_and_answers_again_once_it_is_repaired(indexed, gallery):
    (path,) = Path(gallery).rglob("*.vectors")
    whole = shutil.copy(path, "backup")
    with servers.query_worker() as (client, _):
        for repair in (lambda: Path(whole).replace(path), lambda: build(indexed, full=True)):
            overwrite(path, b"?")
            servers.wait_until(lambda: client.get("/readyz").status_code == 503)
            assert client.post("/v1/search/vectors", json={"vectors": VECTORS[:1].tolist()}).status_code == 503
            repair()
            servers.wait_until(lambda: client.get("/readyz").status_code == 200)
            reply = client.post("/v1/search/vectors", json={"vectors": VECTORS[1200:1201].tolist()})
            assert servers.hits_in(reply)[0]["photo"] == "/photos/1200.jpg"
    for each in Path(gallery).rglob("*.vectors"):
        overwrite(each, b"!")
    assert "reindex --full" in refusal("serve", "--port", servers.free_port())


@pytest.mark.parametrize("last", ["full", "plain"])
def test_a_full_reindex_takes_effect_whichever_build_ends_last(indexed, last):
    old = view_of(indexed).snapshot.release.training
    with Job(indexed) as full:
        add(indexed, Faces(64).strangers(10), first=3000)
        with Job(indexed) as plain:
            for job in (plain, full) if last == "full" else (full, plain):
                summary = build_release(job, map, full=job is full)
                assert summary.retrained == (job is full)
    assert view_of(indexed).snapshot.release.training.file.name != old.file.name
    assert (result("status")["faces"], result("check")["ok"]) == (3010, True)


def test_a_purge_ends_though_deletions_keep_coming(indexed, monkeypatch):
    def busy(*arguments, real=purge.build_release, **options):
        builds.append(real(*arguments, **options))
        if len(builds) < 12:
            remove(indexed, [f"/photos/{100 + len(builds)}.jpg"])

    builds = []
    result("erase", "--identity", "0")
    monkeypatch.setattr(purge, "build_release", busy)
    with Job(indexed) as job:
        purge.purge(job, map, None)
        assert (len(builds), job.head.purge.covers >= job.head.erased) == (1, True)
    assert (len(live(indexed)), result("check")["ok"]) == (2995, True)


@pytest.mark.parametrize("command", ["export", "check"])
def test_a_long_read_keeps_its_files_through_a_cleanup(gallery, monkeypatch, command):
    def overtaken(*arguments, **options):
        monkeypatch.setattr(*patched, real)
        remove(objects, ["/photos/0.jpg"])
        assert result("cleanup", "--grace", "0s")["files_rewritten"]
        return real(*arguments, **options)

    add(objects := create(gallery), random_vectors(4))
    patched = (type(view_of(objects)), "scan") if command == "export" else (checking, "_miscounts")
    real = getattr(*patched)
    monkeypatch.setattr(*patched, overtaken)
    assert len(exported()) == 4 if command == "export" else result("check")["ok"]
    assert not list(Path(gallery).glob("leases/*"))


@pytest.mark.parametrize("room", [0, 60_000, 800_000])
def test_on_a_full_disk_reindex_says_so_and_cleanup_makes_room(tmp_path, mount, monkeypatch, room):
    (disk := tmp_path / "disk").mkdir()
    mount(disk, "20m")
    monkeypatch.setenv("FACEDEX_GALLERY", str(disk / "gallery"))
    monkeypatch.setattr("index.search.sizing.EXACT_BELOW", 1000)
    add(objects := create(str(disk / "gallery"), 64), VECTORS)
    for _ in range(8):
        build(objects, full=True)
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass
    with (disk / "filler").open("r+b") as file:
        file.truncate((disk / "filler").stat().st_size - room)

    assert "No space left" in refusal("reindex", "--full")
    assert result("check")["ok"]
    if not room:
        assert "--grace 0s" in refusal("cleanup")
    assert result("cleanup", "--grace", "0s")["files_deleted"] >= 12
    result("reindex", "--full")
    assert find_themselves(objects, range(0, 3000, 10))


def test_a_killed_check_goes_on_where_it_stopped_and_still_sees_new_damage(indexed, gallery, monkeypatch):
    def dying(function, tasks):
        yield from map(function, tasks)
        if function.func is checking._faults_unless_verified:
            raise KeyboardInterrupt

    def files_read():
        with mock.patch.object(checking, "fault_in", wraps=checking.fault_in) as reading:
            problems = checking.check_gallery(indexed, map).problems
        return [call.args[1].name for call in reading.call_args_list], [each.split()[0] for each in problems]

    monkeypatch.setattr(checking, "_BYTES_A_TASK", 1)
    monkeypatch.setattr(checking, "_WORTH_RECEIPTS", 2)
    snapshot = view_of(indexed).snapshot
    with pytest.raises(KeyboardInterrupt):
        checking.check_gallery(indexed, dying)
    damaged = snapshot.release.shards[0].vectors.name
    overwrite(Path(gallery, damaged))
    assert files_read() == ([damaged], [damaged])
    assert files_read() == ([blob.name for blob in snapshot.blobs], [damaged])
