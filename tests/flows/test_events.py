import json
import os
import shutil
import signal
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import boto3
import httpx
import psutil
import pytest

from flows.deployments import EVENT
from flows.events import ingest_events
from flows.intake import sqs
from flows.intake.process import Intake
from flows.intake.watching import changed_photos
from index.log.commits import Log
from index.objects.opening import open_objects
from index.sources import inbox
from index.sources.notifications import photos_in
from index.sources.source import Source
from schemas.errors import GalleryError, InputError, StorageError
from schemas.settings import Settings
from tests import servers
from tests.command import FACEDEX, identities, refusal, result, start
from tests.galleries import live
from tests.photos import encoded, folder_of_people, portrait, save
from tests.servers import is_loopback
from workers.query.sockets import listening

RECORDS = {
    "Records": [
        {"eventName": "s3:ObjectCreated:Put", "s3": {"bucket": {"name": "b"}, "object": {"key": "a+%C3%A9%2B.jpg"}}}
    ]
}


@pytest.mark.parametrize(
    ("event", "keys"),
    [
        (RECORDS, ["a é+.jpg"]),
        ({"Type": "Notification", "Message": json.dumps(RECORDS)}, ["a é+.jpg"]),
        (
            {"source": "aws.s3", "detail": {"bucket": {"name": "b"}, "object": {"key": "a+b.jpg"}}},
            ["a+b.jpg", "a b.jpg"],
        ),
        ({"Service": "Amazon S3", "Event": "s3:TestEvent"}, []),
    ],
)
def test_each_envelope_names_its_photos(event, keys):
    assert photos_in(json.dumps(event)) == [f"s3://b/{key}" for key in keys]


@pytest.mark.parametrize(
    "message",
    ["", "[]", "{}", '{"photos": [1]}', '{"photos": ["/a\\u0000"]}', '{"photos": ["\\ud800"]}', "[" * 99999],
    ids=len,
)
def test_anything_else_is_refused(message):
    with pytest.raises(InputError):
        photos_in(message)


def test_hints_are_only_hints(no_ray, tmp_path, gallery, monkeypatch):
    monkeypatch.setenv("FACEDEX_LABELS", "folders")
    photos, objects = folder_of_people(tmp_path / "photos", 2, 1), open_objects(gallery)
    result("ingest", photos, "--model", "dlib")
    outside, unhinted = save(portrait(5), tmp_path / "outside.jpg"), save(portrait(6), photos / "p6/1.jpg")
    (photos / "p1/1.jpg").unlink()
    hints = [
        save(portrait(3), photos / "p3/1.jpg"),
        photos / "p1/1.jpg",
        photos / "p2/1.jpg",
        photos / "never.jpg",
        photos / "p6",
    ]
    hints += [outside, photos / "../outside.jpg", f"{photos}/{outside}", save(portrait(7), photos / ".hidden.jpg")]
    for _ in range(2):
        inbox.post(objects, map(str, hints))
    summary = ingest_events(str(photos), Settings.load())
    assert (summary.photos_processed, summary.photos_deleted, inbox.is_empty(objects)) == (1, 1, True)
    assert identities() == [("p2/1.jpg", "p2"), ("p3/1.jpg", "p3")]

    inbox.post(objects, [str(unhinted), str(photos / "p2/1.jpg")])
    photos.rename(tmp_path / "unmounted")
    with pytest.raises(InputError):
        ingest_events(str(photos), Settings.load())
    assert (len(identities()), inbox.is_empty(objects)) == (2, False)


def test_the_intake_indexes_a_long_tail_apart_from_its_batches(no_ray, tmp_path, gallery):
    photos = folder_of_people(tmp_path / "photos", 1, 1)
    result("ingest", photos, "--model", "dlib")
    with mock.patch.dict(os.environ, FACEDEX_MAX_TAIL="1"):
        intake = Intake(Source(str(photos)), Settings.load())
        inbox.post(open_objects(gallery), [str(save(portrait(2), photos / "2.jpg"))])
        intake._drain()
    assert result("status")["unindexed_faces"] == 2
    Path(gallery).rename("away")
    with pytest.raises(GalleryError):
        intake._index()
    Path("away").rename(gallery)
    assert intake._grown.is_set()  # so the next call does not wait for another event
    intake._index()
    assert result("status")["unindexed_faces"] == 0


def test_queue_messages_are_deleted_only_once_the_inbox_holds_them(no_ray, moto, new_bucket, gallery, monkeypatch):
    bucket, session = new_bucket(moto), boto3.Session()
    queue = session.client("sqs")
    url = queue.create_queue(QueueName=bucket[5:], Attributes={"VisibilityTimeout": "1"})["QueueUrl"]
    arn = queue.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    rule = {"QueueConfigurations": [{"QueueArn": arn, "Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]}]}
    open_objects(bucket).put("in/first.jpg", encoded(portrait(1)))
    result("ingest", f"{bucket}/in", "--model", "dlib")
    session.client("s3").put_bucket_notification_configuration(Bucket=bucket[5:], NotificationConfiguration=rule)
    for key in ("in/a é+%.jpg", "out/b.jpg"):
        open_objects(bucket).put(key, encoded(portrait(2)))
    open_objects(bucket).delete("in/first.jpg")
    queue.send_message(QueueUrl=url, MessageBody="poison")

    source, objects = Source(f"{bucket}/in"), open_objects(gallery)
    with monkeypatch.context() as patch:
        patch.setattr(inbox, "post", mock.Mock(side_effect=StorageError))
        with pytest.raises(StorageError):
            sqs.relay(url, source, objects)
    assert sqs.relay(url, source, objects)
    ingest_events(f"{bucket}/in", Settings.load())
    assert live(objects) == [f"{bucket}/in/a é+%.jpg"]
    assert {path.read_text() for path in Path(gallery).glob("inbox/*")} == {"poison"}
    counts = ["ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible"]
    assert set(queue.get_queue_attributes(QueueUrl=url, AttributeNames=counts)["Attributes"].values()) == {"0"}


def test_the_watcher_sees_files_in_new_folders_and_asks_for_a_listing_when_one_goes(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    seen, listings, stopping = set(), [], threading.Event()

    def watch():
        for part in changed_photos(Source(str(photos), str(photos / "gallery")), stopping, lambda: listings.append(1)):
            seen.update(part)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    servers.wait_until(lambda: listings)
    save(portrait(1), photos / "gallery/own.jpg")
    (photos / "clip.mp4").touch()
    folder_of_people(tmp_path / "outside", 1, 2).rename(photos / "new")
    servers.wait_until(lambda: len(seen) > 1)
    assert (seen, len(listings)) == ({str(photos / f"new/p1/{number}.jpg") for number in (1, 2)}, 1)
    (photos / "new").rename(tmp_path / "away")
    servers.wait_until(lambda: len(listings) > 1)
    stopping.set()
    thread.join()


@pytest.mark.parametrize("how", ["replaced", "remounted"])
def test_the_watcher_goes_on_hearing_after_its_folder_is_swapped(tmp_path, request, how):
    (photos := tmp_path / "photos").mkdir()
    mount = request.getfixturevalue("mount") if how == "remounted" else None
    if mount:
        mount(photos)
    seen, listings, stopping = set(), [], threading.Event()

    def watch():
        while not stopping.is_set():  # as the intake repeats it
            with suppress(InputError):
                for part in changed_photos(Source(str(photos)), stopping, lambda: listings.append(1)):
                    seen.update(part)

    def is_heard():
        (photos / "new.jpg").touch()
        time.sleep(0.5)
        return seen

    (thread := threading.Thread(target=watch, daemon=True)).start()
    servers.wait_until(lambda: listings)
    if mount:
        mount(photos)
    else:
        photos.rename(tmp_path / "away")
        photos.mkdir()
    assert servers.wait_until(is_heard, 20) == {str(photos / "new.jpg")}
    assert len(listings) > 1
    stopping.set()
    thread.join()


@pytest.mark.parametrize(
    ("name", "value"), [("CLEANUP_SCHEDULE", "61 * * * *"), ("INGEST_SCHEDULE", "often"), ("HOST", "0.0.0.0")]
)
def test_up_refuses_bad_settings_before_it_starts_anything(no_ray, tmp_path, name, value):
    with mock.patch.dict(os.environ, {f"FACEDEX_{name}": value}):
        assert value in refusal("up", folder_of_people(tmp_path / "photos", 1, 1), "--model", "dlib", status=2)


@contextmanager
def running_up(*arguments, **environment):
    with open("up.log", "w") as log, start(FACEDEX, "up", *arguments, "--json", stderr=log, **environment) as process:
        try:
            yield process, json.loads(process.stdout.readline() or pytest.fail(Path("up.log").read_text()))
        finally:
            process.terminate()


@pytest.mark.slow
def test_up_keeps_a_folder_searchable_through_kills_and_stops_what_it_started(dlib, tmp_path, gallery):
    photos, objects = folder_of_people(tmp_path / "photos", 1, 1), open_objects(gallery)
    flags = "--model", "dlib", "--labels", "folders", "--port", servers.free_port()
    settings = {"FACEDEX_INGEST_SCHEDULE": "off", "FACEDEX_REINDEX_SCHEDULE": "25s"}
    ports = {f"FACEDEX_{part}_PORT": str(servers.free_port()) for part in ("PREFECT", "RAY")}
    with running_up(photos, *flags, **settings, **ports) as (process, addresses):
        assert [addresses[part].rpartition(":")[2] for part in ("prefect", "ray")] == list(ports.values())
        prefect = servers.prefect_api(f"{addresses['prefect']}/api", auth=tuple(addresses["prefect_login"].split(":")))

        def named(person):
            reply = httpx.post(
                f"{addresses['query_worker']}/v1/search", content=encoded(portrait(person, 2)), timeout=60
            )
            time.sleep(0.3)
            return [hit["identity"] for hit in reply.json()["results"][0]["faces"][0]["hits"] if hit["match"]]

        def family(part=""):
            return [
                member for member in psutil.Process(process.pid).children(recursive=True) if part in command_of(member)
            ]

        def completed():
            time.sleep(0.5)
            runs = prefect.post(
                "/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}
            ).json()
            return {(run["created_by"] or {}).get("type") for run in runs if run["deployment_id"]}

        servers.wait_until(lambda: named(1) == ["p1"], 120)
        save(portrait(2), photos / "p2/1.jpg")
        servers.wait_until(lambda: named(2) == ["p2"])
        servers.wait_until(lambda: {person["name"] for person in result("people")["people"]} == {"p1", "p2"})
        (photos / "p2/1.jpg").unlink()
        servers.wait_until(lambda: named(2) == [])

        servers.wait_until(
            lambda: len(prefect.post("/deployments/filter").json()) == 4 and prefect.post("/automations/filter").json()
        )
        event = {"id": str(uuid.uuid4()), "event": EVENT, "resource": {"prefect.resource.id": str(photos)}}
        event |= {"occurred": datetime.now(UTC).isoformat(), "payload": {"photos": [str(photos / "p1/1.jpg")]}}
        prefect.post("/events", json=[event])
        servers.wait_until(lambda: completed() >= {"AUTOMATION", "SCHEDULE"}, 120)
        assert httpx.post(f"{addresses['prefect']}/api/deployments/filter").status_code == 401

        shutil.copytree(folder_of_people(tmp_path / "burst", 40, 4), photos / "burst")
        servers.wait_until(lambda: len(live(objects)) > 1)
        for victim in (family("ray::_Host")[0], family("flows.cli intake")[0]):
            victim.kill()
        save(portrait(3), photos / "while it was down.jpg")
        servers.wait_until(lambda: len(live(objects)) >= 162 and inbox.is_empty(objects), 180)
        assert live(objects) == sorted(map(str, photos.rglob("*.jpg")))

        members = family()
        assert all(
            is_loopback(end.ip)
            for member in members
            for each in sockets_of(member)
            for end in (each.laddr, each.raddr)
            if end
        )
        process.send_signal(signal.SIGINT)
        assert process.wait(90) == 0
    servers.wait_until(lambda: not any(map(command_of, members)), 20)


@pytest.mark.slow
def test_up_imports_nothing_from_the_working_folder_and_leaves_nothing_when_it_is_killed(dlib, tmp_path, gallery):
    for name in ("schemas", "index", "workers", "flows"):
        Path(f"{name}.py").write_text("raise SystemExit('the user's own module')")
    photos, port, scratch = folder_of_people(tmp_path / "photos", 1, 1), servers.free_port(), Path(mkdtemp())
    settings = {"FACEDEX_REINDEX_SCHEDULE": "10s", "TMPDIR": str(scratch)}
    with running_up(photos, "--model", "dlib", "--port", port, **settings) as (process, _):
        servers.wait_until(lambda: Log(open_objects(gallery)).require().release.shards, 180)
        members = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    servers.wait_until(lambda: not any(map(command_of, members)) and not list(scratch.glob("facedex-*")), 30)
    listening("127.0.0.1", port).close()
    shutil.rmtree(scratch)


def command_of(process):
    """Empty once it has ended."""
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def sockets_of(process):
    with suppress(psutil.Error):
        return [each for each in process.net_connections() if each.status in ("LISTEN", "ESTABLISHED")]
    return []
