"""Enrolling, verifying, and managing identities and people."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image, ImageFilter

from index.objects.opening import open_objects
from tests import servers
from tests.command import contents, exported, result
from tests.galleries import NAME, traces
from tests.people import people_of
from tests.photos import astronaut, encoded, portrait, save, scene
from tests.servers import hits_in


def enrol(client, name, image, **options):
    data = image if isinstance(image, bytes) else encoded(image)
    return client.post("/v1/enrol", params={"identity": name, **options}, content=data)


def verify(client, name, image):
    return client.post("/v1/verify", params={"identity": name}, content=encoded(image))


def reason(reply):
    assert reply.status_code == 422, reply.text
    return reply.json()["error"]["code"]


def test_a_check_in_service_from_enrolment_to_erasure(editable, gallery):
    photo, badge = encoded(portrait(9), comment=b"a secret photo"), {"badge": "a secret number", "doors": [1, None]}
    first, again, second = (enrol(editable, NAME, each) for each in (photo, photo, portrait(9, 2)))
    assert [reply.status_code for reply in (first, again, second)] == [201] * 3
    assert first.json() == again.json()
    assert (
        first.json()["person_id"]
        == second.json()["person_id"]
        == editable.get(f"/v1/people/{NAME}").json()["person_id"]
    )
    assert editable.patch(f"/v1/identities/{NAME}", json={"metadata": badge}).json() == {
        "identity": NAME,
        "faces": 2,
        "metadata": badge,
    }

    best = hits_in(editable.post("/v1/identify", content=encoded(portrait(9, 3))))[0]
    assert (best["identity"], best["match"], best["metadata"]) == (NAME, True, badge)
    same, other = (verify(editable, NAME, image).json() for image in (portrait(9, 3), portrait(1)))
    assert (same["match"], same["score"], same["metadata"], other["match"]) == (True, best["score"], badge, False)
    whole = Image.open(io.BytesIO(editable.get(f"/v1/faces/{first.json()['face_id']}/photo").content))
    assert (whole.size, "comment" in whole.info) == (portrait(9).size, False)
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    assert {face["name"] for face in people_of(open_objects(gallery)).values()} >= {NAME}
    assert editable.get(f"/v1/faces/{first.json()['face_id']}/crop").status_code == 200
    assert any(b"secret photo" in data for data in contents(gallery).values())

    assert editable.delete(f"/v1/identities/{NAME}").json()["faces_erased"] == 2
    assert verify(editable, NAME, portrait(9, 3)).status_code == 404
    assert reason(enrol(editable, "anyone", photo)) == "erased"
    servers.wait_until(lambda: result("cleanup", "--grace", "0s")["erasures_purged"])
    assert traces(contents(gallery), []) == []
    assert not any(b"secret" in data for data in contents(gallery).values())
    assert result("check")["ok"]


def test_a_refusal_gives_its_reason_and_stores_nothing(editable):
    pair = scene((500, 300), (portrait(10), (5, 5)), (portrait(11), (254, 20)))
    refused = {
        "bad_photo": b"\x00\x01",
        "no_face": scene((200, 200)),
        "poor_face": astronaut().filter(ImageFilter.GaussianBlur(6)),
        "no_main_face": pair,
        "other_identity": portrait(2, 5),
    }
    commits = result("status")["commits"]
    assert [reason(enrol(editable, "new", image)) for image in refused.values()] == list(refused)
    assert result("status")["commits"] == commits
    assert 'facedex_enrolments_total{outcome="no_face"} 1.0' in editable.get("/metrics").text

    forced = enrol(editable, "new", portrait(2, 5), force=True)
    assert enrol(editable, "new", portrait(2, 5)).json() == forced.json()
    assert reason(enrol(editable, "p2", portrait(2, 5))) == "other_identity"
    moved = enrol(editable, "p2", portrait(2, 5), force=True).json()
    assert (moved["face_id"], moved["person_id"]) == (
        forced.json()["face_id"],
        editable.get("/v1/people/p2").json()["person_id"],
    )


def test_enrolments_at_two_workers_share_commits_and_give_each_name_one_person(editable, gallery):
    with servers.query_worker() as (replica, _), ThreadPoolExecutor(16) as threads:
        asked = [(person, number) for person in range(12, 20) for number in range(1, 5)]
        commits = result("status")["commits"]
        replies = list(
            threads.map(
                lambda each: enrol((editable, replica)[each[1] % 2], f"n{each[0]}", portrait(*each), force=True), asked
            )
        )
        enrolled = [reply.json() for reply in replies if reply.status_code == 201]
        assert len(enrolled) > 24
        assert len({(each["identity"], each["person_id"]) for each in enrolled}) == len(
            {each["identity"] for each in enrolled}
        )
        servers.wait_until(lambda: replica.get("/v1/status").json()["faces"] == 10 + len(enrolled))
    commits_with_photos = [path for path in Path(gallery, "log").glob("0*.json") if b'"photos.ok"' in path.read_bytes()]
    assert len([path for path in commits_with_photos if int(path.stem) > commits]) < len(enrolled)
    people_of(open_objects(gallery))


def test_metadata_follows_a_rename_and_goes_with_the_last_face(editable):
    def metadata():
        return {
            each["identity"]: each["metadata"]
            for each in editable.get("/v1/identities").json()["identities"]
            if each["metadata"]
        }

    editable.patch("/v1/identities/p1", json={"metadata": {"a": 1}})
    assert editable.patch("/v1/identities/p1", json={"name": "a/b"}).json()["metadata"] == {"a": 1}
    editable.patch("/v1/identities/p2", json={"name": "two", "metadata": {"b": 2}})
    assert metadata() == {"a/b": {"a": 1}, "two": {"b": 2}}
    editable.patch("/v1/identities/two?force=true", json={"name": "a/b"})
    *others, last = (face["face_id"] for face in editable.get("/v1/identities/a/b").json()["faces"])
    for face in others:
        assert editable.delete(f"/v1/faces/{face}").status_code == 200
    assert metadata() == {"a/b": {"a": 1}}
    editable.patch(f"/v1/faces/{last}", json={"identity": None})
    editable.patch(f"/v1/faces/{last}", json={"identity": "a/b"})
    assert metadata() == {}


def test_people_are_named_corrected_and_erased(editable, tmp_path):
    for number in (1, 2, 3):
        save(portrait(9, number), tmp_path / "more" / f"{number}.jpg")
    save(scene((200, 200)), tmp_path / "more/wall.jpg")
    result("ingest", tmp_path / "more")
    (person,) = servers.wait_until(lambda: editable.get("/v1/people?unnamed=true").json()["people"])
    assert [Path(each["photo"]).name for each in editable.get("/v1/photos?no_face=true").json()["photos"]] == [
        "wall.jpg"
    ]

    route = f"/v1/people/{person['person_id']}"
    assert editable.patch(route, json={"name": "nine"}).json()["people"] == [person | {"name": "nine"}]
    guess = next(face for face in exported() if face["person_name"] == "nine" and not face["identity"])
    assert editable.patch(f"/v1/faces/{guess['face_id']}", json={"not_person": "nine"}).json()["faces_taken_out"] == 1
    assert editable.get(route).json()["faces"] == 2
    preview = editable.delete(route, params={"dry_run": True}).json()
    assert (preview["faces_erased"], len(preview["would_erase"])) == (0, 2)
    assert editable.delete(route, params={"force": True}).json()["face_ids"] == sorted(
        each["face_id"] for each in preview["would_erase"]
    )
    assert (editable.get(route).status_code, editable.get(f"/v1/faces/{guess['face_id']}").status_code) == (404, 200)


def test_events_say_which_photos_are_ignored_and_the_rest_count_as_backlog(editable, served):
    photos = [f"{served.photos}/new.jpg", f"{served.photos}/film.mp4", f"{served.photos}/.trash/a.jpg", "/other/a.jpg"]
    reply = editable.post("/v1/events", json={"photos": photos}).json()
    assert (reply["photos"], [each["reason"] for each in reply["ignored"]]) == (
        1,
        ["video", "hidden", "outside_source"],
    )
    assert "facedex_intake_backlog 1.0" in editable.get("/metrics").text


@pytest.mark.slow
def test_enrolled_photos_migrate_from_a_copy_of_the_gallery(no_ray, tmp_path, gallery, other_pack):
    with servers.query_worker("--model", "dlib") as (client, _):
        face = enrol(client, "nine", portrait(9)).json()["face_id"]
    copy = shutil.move(gallery, tmp_path / "copy")
    result("migrate", "--model", other_pack, "--gallery", copy)
    found = result("search", save(portrait(9, 2), tmp_path / "probe.jpg"), "--gallery", copy)
    assert found["results"][0]["faces"][0]["hits"][0]["face_id"] == face


def test_the_check_in_service_of_the_docs_runs(gallery, capsys):
    page = (Path(__file__).parents[3] / "docs/guides/check-in.md").read_text()
    program = page.partition("```python")[2].partition("```")[0]
    save(portrait(9), Path("ana.jpg").absolute())
    save(portrait(9, 2), Path("door.jpg").absolute())
    with servers.query_worker("--model", "dlib") as (client, _):
        exec(program.replace(":8000", f":{client.base_url.port}"), {})
    assert capsys.readouterr().out.splitlines() == ["True", "[('Ana Lima', {'badge': 4711})]", "1"]
