"""A query worker while its gallery changes."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from flows import migrate
from index.objects.opening import open_objects
from index.sources import inbox
from schemas.errors import StorageError
from tests import servers
from tests.command import contents, exported, refusal, result
from tests.galleries import add, build, create, random_vectors, rows_of, traces
from tests.photos import encoded, folder_of_people, portrait, save
from tests.servers import hits_in, problem

VECTORS = random_vectors(12, 64)


def found(client, row, **options):
    hits = hits_in(client.post("/v1/search/vectors", json={"vectors": [VECTORS[row].tolist()]}, **options))
    return any(hit["score"] > 0.999 for hit in hits)


@contextmanager
def under_load(ask):
    """`ask` must hold at every moment."""

    def keep_asking():
        while not done.wait(0.005):
            assert ask()

    done = threading.Event()
    with ThreadPoolExecutor(1) as threads:
        asking = threads.submit(keep_asking)
        try:
            yield
        finally:
            done.set()
        asking.result()


def test_new_faces_releases_and_erasures_show_with_no_failed_request(moto, new_bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("FACEDEX_GALLERY", bucket := new_bucket(moto))
    add(objects := create(bucket, 64), VECTORS[:4], identities=["stays", "a/b c", "Zoë Quist", "d"])
    build(objects)
    with servers.query_worker(FACEDEX_CACHE=str(tmp_path / "its")) as (client, _), under_load(lambda: found(client, 0)):
        add(objects, VECTORS[4:8], first=4)
        servers.wait_until(lambda: found(client, 7))
        for row, route in ((1, "identities/a%2Fb c"), (5, "photos?uri=/photos/5.jpg")):
            assert client.delete(f"/v1/{route}").json()["faces_erased"] == 1
            assert not found(client, row)
        result("erase", "--identity", "Zoë Quist")
        servers.wait_until(lambda: not found(client, 2))
        assert traces(contents(tmp_path / "its"), VECTORS[2:3])

        with under_load(lambda: not any(found(client, row) for row in (1, 2, 5))):
            assert result("cleanup", "--grace", "0s")["erasures_purged"]
            assert traces(contents(tmp_path / "its"), VECTORS[[1, 2, 5]]) == []
            add(objects, VECTORS[8:], first=8)
            build(objects)
            servers.wait_until(
                lambda: (
                    "facedex_tail_faces 0.0" in (text := client.get("/metrics").text) and "facedex_faces 9.0" in text
                )
            )
        assert [row for row in range(12) if not found(client, row)] == [1, 2, 5]


def test_keys_limits_staleness_and_a_clean_stop(gallery, tmp_path):
    secret = save(portrait(1), tmp_path / "not-ingested.jpg")
    rows = rows_of(VECTORS[:2], identities="ab").set_column(0, "photo", pa.array([str(secret), "/photos/1.jpg"]))
    pq.write_table(rows, "rows.parquet")
    result("import", "rows.parquet")
    assert "FACEDEX_SEARCH_KEYS" in refusal("serve", "--host", "0.0.0.0", status=2)
    search, admin = ({"headers": {"authorization": f"Bearer {key}"}} for key in ("door:s3cret", "adm1n"))
    settings = {"SEARCH_KEYS": "other, door:s3cret", "ADMIN_KEYS": "adm1n", "STALE_AFTER": "2s"}
    with servers.query_worker(**{f"FACEDEX_{name}": value for name, value in settings.items()}) as (client, process):
        for wrong in ("", "Bearer", "Bearer s3cret", "Basic adm1n"):
            assert problem(client.get("/v1/status", headers={"authorization": wrong}))[0] == 401
        paths = client.get("/openapi.json").json()["paths"] | {"/v1/a-later-route": ["post", "patch"]}
        changing = [(method, path) for path, methods in paths.items() for method in methods if method != "get"]
        allowed = {path for method, path in changing if client.request(method, path, **search).status_code != 403}
        assert allowed == {
            "/v1/search",
            "/v1/identify",
            "/v1/search/vectors",
            "/v1/compare",
            "/v1/verify",
            "/v1/preview",
        }
        assert client.delete("/v1/identities/b", **admin).status_code == 200
        assert client.post("/v1/events", json={"photos": ["s3://b/k"]}, **admin).status_code == 202
        assert inbox.take(open_objects(gallery), 9)[1] == ["s3://b/k"]
        assert problem(client.get(f"/v1/faces/{exported()[0]['face_id']}/crop", **search))[0] == 404
        assert "vectors only" in problem(client.post("/v1/search", content=secret.read_bytes(), **search))[1]

        damaged = Path(gallery, f"log/{result('status')['commits'] + 1:012d}.json")
        damaged.write_text("unreadable")
        servers.wait_until(lambda: client.get("/readyz").status_code == 503)
        assert problem(client.post("/v1/search/vectors", json={"vectors": [[1] * 64]}, **search))[0] == 503
        assert client.get("/healthz").status_code == 200
        damaged.unlink()
        servers.wait_until(lambda: client.get("/readyz").status_code == 200)

        assert found(client, 0, **search)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    audited = pq.read_table(Path(gallery, "audit")).sort_by("time").select(["key", "route"]).to_pylist()
    assert [tuple(row.values()) for row in audited] == [
        ("admin-1", "DELETE /v1/identities/{name}"),
        ("door", "POST /v1/search/vectors"),
    ]
    assert list(Path(gallery).glob("leases/*")) == []
    assert "Traceback" not in Path("worker.log").read_text()


def test_a_gallery_migrates_under_load_and_keeps_ids_labels_and_erasures(no_ray, tmp_path, other_pack, monkeypatch):
    photos = folder_of_people(tmp_path / "photos", 4, 2)
    result("ingest", photos, "--model", "dlib", "--labels", "folders")
    result("label", "--face", exported()[0]["face_id"], "--as", "Ana")
    result("erase", "--identity", "p3")
    (photos / "p4/1.jpg").rename("deleted.jpg")
    result("ingest", photos)
    result("reindex")
    before, probe = exported(), (photos / "p2/1.jpg").read_bytes()

    (photos / "p1/2.jpg").rename("away.jpg")
    assert "p1/2.jpg" in refusal("migrate", "--model", other_pack)
    (photos / "p1/2.jpg").write_bytes(encoded(portrait(20)))
    assert "p1/2.jpg" in refusal("migrate", "--model", other_pack)
    Path("away.jpg").replace(photos / "p1/2.jpg")
    assert exported() == before

    def meanwhile(*arguments, real=migrate.calibrate):
        result("label", "--identity", "p2", "--as", "Bo")
        result("erase", "--photo", photos / "p4/2.jpg")
        result("cleanup", "--grace", "0s")
        return real(*arguments)

    monkeypatch.setattr(migrate, "calibrate", meanwhile)
    with servers.query_worker() as (client, _):
        with under_load(lambda: hits_in(client.post("/v1/search", content=probe))[0]["score"] > 0.999):
            assert result("migrate", "--model", other_pack)["faces_embedded"] == 4
            vector = {"vectors": [exported()[0]["embedding"]]}
            servers.wait_until(
                lambda: (
                    (reply := client.post("/v1/search/vectors", json=vector)).is_success
                    and hits_in(reply)[0]["score"] > 0.999
                )
            )
        assert result("cleanup", "--grace", "0s")["erasures_purged"]
    after = exported()
    assert [(face["face_id"], face["identity"]) for face in after] == [
        (face["face_id"], name) for face, name in zip(before, ["Ana", "p1", "Bo", "Bo"], strict=False)
    ]
    assert [face["person_id"] for face in after] == [face["person_id"] for face in before[:4]]
    assert traces(contents("gallery"), [face["embedding"] for face in before]) == []

    Path("deleted.jpg").rename(photos / "p4/1.jpg")
    (photos / "p3/1.jpg").rename(photos / "renamed.jpg")
    assert result("ingest", photos)["faces_erased_before"] == 1
    assert [face["identity"] for face in exported()[4:]] == ["p4"]
    assert result("check")["ok"]


def test_a_migration_that_was_killed_does_not_embed_again(no_ray, tmp_path, other_pack, monkeypatch):
    result("ingest", folder_of_people(tmp_path / "photos", 2, 1), "--model", "dlib")
    with monkeypatch.context() as patch:
        patch.setattr(migrate, "calibrate", mock.Mock(side_effect=StorageError("killed")))
        refusal("migrate", "--model", other_pack)
    result("cleanup")
    assert result("status")["model"] == "dlib"
    monkeypatch.setattr("workers.models.reembedding.stored_photo", mock.Mock(side_effect=AssertionError))
    assert result("migrate", "--model", other_pack)["model"] == result("status")["model"] != "dlib"
    assert result("check")["ok"]


def test_a_worker_reads_probes_with_the_settings_of_the_latest_ingest(no_ray, tmp_path):
    photos = folder_of_people(tmp_path / "photos", 2, 1)
    result("ingest", photos, "--model", "dlib")

    def accepted_faces():
        reply = client.post("/v1/search", content=encoded(portrait(1)))
        return sum(face["rejected"] is None for face in reply.json()["results"][0]["faces"])

    with servers.query_worker() as (client, _):
        assert accepted_faces() == 1
        result("ingest", photos, "--min-face", 120)
        servers.wait_until(lambda: accepted_faces() == 0)
