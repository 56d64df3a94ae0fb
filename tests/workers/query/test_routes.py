import base64
import io
import json
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from index.gallery.audit import matched_since
from index.objects.opening import open_objects
from schemas.api import MAX_BODY, NPY
from tests import servers
from tests.command import FACEDEX, contents, exported, refusal, result, result_of_process, start
from tests.photos import encoded, portrait, scene
from tests.servers import hits_in, problem
from tests.workers.query.conftest import HOSTILE

PROBE = encoded(portrait(2, 5))


@pytest.fixture
def api(served, monkeypatch):
    monkeypatch.setenv("FACEDEX_GALLERY", str(served.gallery))
    return served.client


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def test_a_photo_gives_what_the_command_gives_however_it_is_sent(api, served):
    Path("probe.jpg").write_bytes(PROBE)
    expected = result("search", "probe.jpg", "--k", 4, "--fpir", 0.05)
    assert api.post("/v1/search?k=4&fpir=0.05", files={"image": ("probe.jpg", PROBE)}).json() == expected
    assert hits_in(api.post("/v1/search?k=4&fpir=0.05", content=PROBE)) == expected["results"][0]["faces"][0]["hits"]
    assert result("search", "probe.jpg", "--k", 4, "--fpir", 0.05, "--server", served.url) == expected
    plain, wrapped, bare = (
        base64.b64encode(PROBE),
        base64.encodebytes(PROBE),
        base64.urlsafe_b64encode(PROBE).strip(b"="),
    )
    for text in (plain, wrapped, bare, b"data:image/jpeg;base64," + plain):
        reply = api.post("/v1/search?k=4&fpir=0.05", json={"image": text.decode()})
        assert hits_in(reply) == expected["results"][0]["faces"][0]["hits"]
    assert [hit["identity"] for hit in hits_in(api.post("/v1/identify?k=9", content=PROBE))][:1] == ["p2"]
    assert len(hits_in(api.post("/v1/identify?k=9", content=PROBE))) == 4
    assert {hit["identity"] for hit in hits_in(api.post("/v1/search?identity=p1&identity=p3", content=PROBE))} == {
        "p1",
        "p3",
    }
    assert api.post("/v1/search", content=encoded(scene((99, 99)))).json()["results"][0]["faces"] == []
    assert problem(api.post("/v1/search", params={"prefix": ["/"] * 33}, content=PROBE))[0] == 422
    assert api.post("/v1/search", content=b"text").json()["results"][0]["error"].startswith("not_an_image")


def test_vectors_give_the_same_as_json_as_npy_and_through_the_command(api, served):
    vectors = np.array([face["embedding"] for face in exported()[:3]])
    as_json = api.post("/v1/search/vectors", json={"vectors": (3 * vectors).tolist(), "k": 2})
    as_npy = api.post("/v1/search/vectors?k=2", content=npy(np.asfortranarray(vectors)), headers={"content-type": NPY})
    assert as_json.json() == as_npy.json()
    assert [hits_in(as_npy, row)[0]["face_id"] for row in range(3)] == [face["face_id"] for face in exported()[:3]]
    np.save("rows.npy", vectors)
    assert result("search", "--vectors", "rows.npy", "--server", served.url) == result(
        "search", "--vectors", "rows.npy"
    )
    assert "Cannot reach" in refusal(
        "search", "--vectors", "rows.npy", "--server", f"http://127.0.0.1:{servers.free_port()}"
    )


def test_a_proxy_is_not_sent_what_is_meant_for_this_machine(served):
    Path("probe.jpg").write_bytes(PROBE)
    dead_end = {"http_proxy": f"http://127.0.0.1:{servers.free_port()}", "no_proxy": "", "NO_PROXY": "example.org"}
    found = result_of_process(FACEDEX, "search", "probe.jpg", "--server", served.url, **dead_end)
    assert found["results"][0]["faces"][0]["hits"][0]["identity"] == "p2"


def test_concurrent_requests_each_get_their_own_answer(api):
    faces = [face for face in exported() if face["embedding"]] * 4

    def ask(number):
        face, k = faces[number], 1 + number % 3
        if number % 4:
            return hits_in(api.post("/v1/search/vectors", json={"vectors": [face["embedding"]], "k": k}))
        return hits_in(api.post(f"/v1/search?k={k}", content=Path(face["photo"]).read_bytes()))

    with ThreadPoolExecutor(16) as threads:
        answers = [(found[0]["face_id"], len(found)) for found in threads.map(ask, range(len(faces)))]
    assert answers == [(face["face_id"], 1 + number % 3) for number, face in enumerate(faces)]


def test_compare(api):
    def compared(other):
        return api.post("/v1/compare", files={"a": PROBE, "b": encoded(other)})

    assert (compared(portrait(2, 1)).json()["match"], compared(portrait(3)).json()["match"]) == (True, False)
    assert problem(compared(scene((99, 99)))) == (400, "No face was found in `b`.")


def test_faces_and_identities_can_be_looked_up(api, dlib):
    listed = api.get("/v1/identities/p2").json()
    face = listed["faces"][0]
    assert (listed["total"], api.get(f"/v1/faces/{face['face_id']}").json()) == (3, face)
    assert "embedding" not in face
    assert api.get(f"/v1/identities/{HOSTILE}").json()["total"] == 1
    similar = hits_in(api.get(f"/v1/faces/{face['face_id']}/similar?k=2"))
    assert {hit["face_id"] for hit in similar} == {other["face_id"] for other in listed["faces"][1:]}
    crop = api.get(f"/v1/faces/{face['face_id']}/crop").content
    assert hits_in(api.post("/v1/search", content=crop))[0]["face_id"] == face["face_id"]
    assert api.get("/v1/status").json() == result("status")
    assert Path(api.get("/v1/rejections/blurry").json()["faces"][0]["photo"]).name == "soft.jpg"
    assert api.get("/v1/failures/empty").json()["photos"][0]["error"].startswith("empty")


@pytest.mark.parametrize(
    ("request_line", "options", "status", "cause"),
    [
        ("POST /v1/search", {}, 400, "Send a photo"),
        ("POST /v1/search", {"files": {"photo": PROBE}}, 400, "`image`"),
        ("POST /v1/search?k=1001", {"content": PROBE}, 422, "k"),
        ("POST /v1/search", {"content": b"P5 20000 20000 255 "}, 413, "pixels"),
        ("POST /v1/search?identities=p1", {"content": PROBE}, 422, "Did you mean 'identity'"),
        ("POST /v1/verify?identity=p1&identity=p2", {"content": PROBE}, 422, "one value"),
        ("POST /v1/verify?identity=P2", {"content": PROBE}, 404, "Did you mean 'p2'"),
        ("POST /v1/enrol?identity=%20", {"content": PROBE}, 400, "empty"),
        ("GET /v1/identities?cursor=WzFd", {}, 400, "cursor"),
        ("GET /v1/people?cursor=!", {}, 400, "cursor"),
        ("GET /v1/photos?after=June", {}, 400, "2019-06"),
        ("GET /v1/photos?person=P2", {}, 404, "Did you mean 'p2'"),
        ("DELETE /v1/people/p2", {}, 409, "force=true"),
        ("PATCH /v1/identities/p2", {"json": {}}, 400, "`metadata`"),
        ("PATCH /v1/identities/p2", {"json": {"nmae": "x"}}, 422, "nmae"),
        ("PATCH /v1/identities/p2", {"json": {"name": "p3"}}, 409, "force=true"),
        ("PATCH /v1/identities/p2", {"json": {"name": "x", "metadata": {"a": "b" * 20_000}}}, 413, "16,384"),
        ("PATCH /v1/identities/p2", {"json": {"metadata": {"a": json.loads("[" * 20 + "]" * 20)}}}, 413, "nested"),
        ("PATCH /v1/identities/p2", {"json": {"metadata": {"a": "b" * 200_000}}}, 413, "limit"),
        ("PATCH /v1/identities/nobody", {"json": {"metadata": {}}}, 404, "no identity"),
        ("PATCH /v1/faces/0123", {"json": {"identity": "a", "not_person": "b"}}, 400, "either"),
        ("GET /v1/status?k=1", {}, 422, "It takes none"),
        ("POST /v1/search?identity=p1&identity=P2", {"content": PROBE}, 404, "Did you mean 'p2'"),
        ("POST /v1/search?prefix=/nowhere", {"content": PROBE}, 404, "No photo"),
        ("POST /v1/search", {"content": b"Ana Lima/photo.jpg\n"}, 400, "--data-binary @"),
        ("POST /v1/search", {"content": b"s3://photos/1"}, 400, "--data-binary @"),
        ("POST /v1/compare", {"files": {"a": PROBE, "b": b"@photo"}}, 400, "--data-binary @"),
        ("POST /v1/search", {"json": {"image": "photo.jpg"}}, 400, "not Base64"),
        ("POST /v1/search", {"json": {"photo": "AAAA"}}, 422, "image"),
        ("POST /v1/search", {"json": {"image": [0] * 99}}, 400, "BASE64"),
        ("POST /v1/search/vectors", {"content": b'{"vectors":[[' + b"0," * 1_290_000}, 413, "10,000"),
        ("POST /v1/compare", {"content": PROBE}, 400, "`a` and `b`"),
        ("POST /v1/search/vectors", {"content": b"{"}, 422, "JSON"),
        ("POST /v1/search/vectors", {"json": {"vectors": [[1, 2]]}}, 400, "128"),
        ("POST /v1/search/vectors", {"json": {"vectors": [[0] * 128]}}, 400, "zero length"),
        ("POST /v1/search/vectors", {"content": npy(np.full((1, 128), np.nan))}, 400, "NaN"),
        ("POST /v1/search/vectors", {"content": npy(np.ones((9, 128)))[:-8]}, 400, "whole .npy"),
        ("POST /v1/search/vectors", {"content": npy(np.array([{}]))}, 400, "whole .npy"),
        ("POST /v1/search/vectors", {"content": npy(np.ones((10_001, 128), np.int8))}, 413, "10,000"),
        ("POST /v1/search/vectors?k=1000", {"content": npy(np.ones((1001, 128), np.int8))}, 413, "hits"),
        ("POST /v1/events", {"json": {"Records": 1}}, 400, "notification"),
        ("GET /v1/faces/0123/crop", {}, 404, "no such face"),
        ("DELETE /v1/identities/nobody", {}, 404, "nothing was erased"),
        ("DELETE /v1/photos", {}, 422, "uri"),
        ("GET /v1/nothing", {}, 404, "Not Found"),
        ("PUT /v1/status", {}, 405, "Not Allowed"),
        ("GET /v1/status", {"headers": {"host": "photos.example"}}, 403, "localhost"),
        ("POST /v1/search", {"content": PROBE, "headers": {"origin": "http://localhost:1"}}, 403, "another origin"),
        ("GET /v1/status", {"headers": {"sec-fetch-site": "cross-site"}}, 403, "another origin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_in_one_shape(api, request_line, options, status, cause):
    refused = problem(api.request(*request_line.split(), **options))
    assert (refused[0], cause in refused[1]) == (status, True), refused


def test_a_body_is_refused_as_soon_as_it_is_known_to_be_too_large(api):
    with socket.create_connection((api.base_url.host, api.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/search HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY + 1}\r\n\r\n".encode()
        )
        assert b" 413 " in connection.recv(99)
    assert problem(api.post("/v1/search", content=(bytes(1 << 20) for _ in range(129))))[0] == 413


def test_a_search_is_audited_and_measured_and_its_probe_is_kept_nowhere(api, served):
    probe = encoded(portrait(2, 6), comment=b"a secret probe")
    reply = api.post("/v1/search?identity=p2", files={"image": ("secret name.jpg", probe)})

    def audited():
        rows = (row for path in served.gallery.glob("audit/*/*.parquet") for row in pq.read_table(path).to_pylist())
        return next((row for row in rows if row["request"] == reply.headers["x-request-id"]), None)

    row = servers.wait_until(audited)
    assert (row["key"], row["route"]) == ("local", "POST /v1/search")
    assert row["faces"] == [hit["face_id"] for hit in hits_in(reply) if hit["match"]] != []
    lines = list(map(json.loads, (served.root / "worker.log").read_text().splitlines()))
    assert [line["status"] for line in lines if line.get("request_id") == row["request"]] == [200]
    assert not any(b"secret" in data for data in contents(served.root).values())
    metrics = api.get("/metrics").text
    rules = yaml.safe_load((Path(__file__).parents[3] / "deploy/alerts.yaml").read_text())["groups"][0]["rules"]
    alerted = {name for rule in rules for name in re.findall(r"facedex_\w+", rule["expr"])}
    assert alerted <= set(re.findall(r"^facedex_\w+", metrics, re.MULTILINE))
    assert re.search(r'facedex_probes_total{outcome="match"} [1-9]', metrics)
    for expected in (
        'stage_seconds_count{stage="embed"}',
        "shards_loaded 1.0",
        "tail_faces 0.0",
        "snapshot_age_seconds",
        "failed_photos 1.0",
    ):
        assert f"facedex_{expected}" in metrics


def test_looking_at_a_face_is_audited_and_does_not_count_as_seeing_the_person(api, served):
    face = api.get("/v1/identities/p3").json()["faces"][0]["face_id"]
    rejected = api.get("/v1/rejections/blurry").json()["faces"][0]["face_id"]
    routes = {f"faces/{face}": face, f"faces/{face}/crop": face, "identities/p3": face, "rejections/blurry": rejected}
    routes |= dict.fromkeys([f"faces/{face}/photo", "identities", "people", "people/p3", "photos?person=p3"], face)
    asked = {api.get(f"/v1/{route}").headers["x-request-id"]: shown for route, shown in routes.items()}

    def audited():
        rows = (row for path in served.gallery.glob("audit/*/*.parquet") for row in pq.read_table(path).to_pylist())
        return {row["request"] for row in rows if asked.get(row["request"]) in row["faces"]} == set(asked)

    servers.wait_until(audited)
    matched = matched_since(open_objects(str(served.gallery)), datetime(2000, 1, 1, tzinfo=UTC))
    assert not any(rejected in ids for ids in matched)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(editable):
    run = ["run", f"{editable.base_url}/openapi.json", "--checks", "not_a_server_error,response_schema_conformance"]
    flags = [
        "--phases",
        "examples,coverage,fuzzing",
        "--max-examples",
        10,
        "--seed",
        0,
        "--generation-database",
        "none",
    ]
    with start(Path(sys.executable).with_name("schemathesis"), *run, *flags) as process:
        out = process.communicate()[0]
    assert process.returncode == 0, out
    assert "/v1/search/vectors" in Path("worker.log").read_text()


@pytest.mark.parametrize(
    ("route", "field", "count"),
    [("identities", "identities", 4), ("people", "people", 4), ("photos", "photos", 11), ("identities/p1", "faces", 3)],
)
def test_pages_add_up_to_the_whole_list(api, route, field, count):
    whole, pages = api.get(f"/v1/{route}").json(), [api.get(f"/v1/{route}?limit=2").json()]
    while cursor := pages[-1]["next"]:
        pages.append(api.get(f"/v1/{route}", params={"limit": 2, "cursor": cursor}).json())
    assert (len(whole[field]), whole["next"], len(pages)) == (count, None, (count + 1) // 2)
    assert [row for page in pages for row in page[field]] == whole[field]


def test_people_and_photos_are_what_the_commands_give(api):
    assert api.get("/v1/people").json() == result("people")
    assert api.get("/v1/photos?person=p2").json() == result("photos", "--person", "p2")
    (person,) = api.get("/v1/people?q=P2").json()["people"]
    assert api.get(f"/v1/people/{person['person_id']}").json() == person
    assert [each["identity"] for each in api.get("/v1/identities?q=IMG").json()["identities"]] == [HOSTILE]


def test_a_long_search_gives_what_short_ones_give(api):
    vectors = np.array([face["embedding"] for face in exported() if face["embedding"]])
    short = api.post("/v1/search/vectors?k=3&per_identity=true", content=npy(vectors[:10])).json()["results"]
    long = api.post("/v1/search/vectors?per_identity=true", json={"vectors": vectors[:10].tolist() * 70, "k": 3})
    assert [each["query"] for each in long.json()["results"]] == [f"vectors[{row}]" for row in range(700)]

    def faces(results):
        return [[hit["face_id"] for hit in each["faces"][0]["hits"]] for each in results]

    assert faces(long.json()["results"]) == faces(short) * 70


@pytest.mark.parametrize("kind", ["crowd", "large"])
def test_a_heavy_photo_gives_what_the_command_gives(api, kind):
    placed = [(portrait(1 + at % 4, 1 + at // 4), (200 * (at % 5), 240 * (at // 5))) for at in range(15)]
    data = encoded(scene((1000, 720), *placed)) if kind == "crowd" else encoded(scene((1700, 1400), placed[6]), "PNG")
    Path("probe").write_bytes(data)
    expected = result("search", "probe", "--k", 30)
    assert len(expected["results"][0]["faces"]) == (15 if kind == "crowd" else 1)
    # The worker searches for the faces in parts of varying size, which can change a last digit.
    for face in expected["results"][0]["faces"]:
        face["threshold"] = pytest.approx(face["threshold"], abs=2e-4)
        for hit in face["hits"]:
            hit["score"] = pytest.approx(hit["score"], abs=1e-5)
    assert api.post("/v1/search?k=30", files={"image": ("probe", data)}).json() == expected


@pytest.mark.skipif(not shutil.which("openapi-python-client"), reason="needs openapi-python-client")
def test_a_generated_client_enrols_searches_and_gets_crops(editable, monkeypatch):
    Path("api.json").write_text(editable.get("/openapi.json").text)
    generate = ["openapi-python-client", "generate", "--path", "api.json", "--meta", "none", "--output-path", "made"]
    subprocess.run(generate, check=True, capture_output=True)
    monkeypatch.syspath_prepend(Path.cwd())
    from made import Client
    from made.api.default import enrol, get_crop, list_identities
    from made.api.search import search, search_vectors
    from made.types import File

    def file(data):
        return File(io.BytesIO(data))

    with Client(str(editable.base_url)) as client:
        enrolled = enrol.sync(client=client, identity="new", body=file(encoded(portrait(9))))
        crop = get_crop.sync(enrolled.face_id, client=client).payload.read()
        assert search.sync(client=client, body=file(crop)).results[0].faces[0].hits[0].identity == "new"
        assert len(search_vectors.sync(client=client, body=file(npy(np.ones((2, 128))))).results) == 2
        assert list_identities.sync(client=client, q="new").total == 1
