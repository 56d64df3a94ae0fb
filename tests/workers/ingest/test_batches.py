"""What happens to a batch when storage or an actor fails under it."""

import os
import signal
import time
from collections import Counter

import pytest

from flows import ingest as ingest_module
from flows.ingest import ingest
from index.objects.opening import open_objects
from index.sources.labels import Labels
from index.sources.pending import Pending
from index.sources.source import Source
from index.tables.job import Job
from schemas.errors import CredentialsError, InputError, StorageError
from schemas.options import Device
from schemas.settings import Settings
from tests.galleries import live, view_of
from tests.photos import folder_of_people, portrait, save
from workers.ingest import worker as photo_worker
from workers.ingest.batches import Assignment
from workers.ingest.worker import PhotoWorker
from workers.models.gallery_pack import ensure_gallery


class Faulty(Source):
    """A folder in which reading the photos of `p2` goes wrong."""

    fault = None

    def read(self, photo):
        if "/p2/" in photo and self.fault:
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.fault == "hang":
                time.sleep(600)
            raise self.fault
        return super().read(photo)


def faulty(fault):
    def make(*arguments, **options):
        source = Faulty(*arguments, **options)
        source.fault = fault
        return source

    return make


@pytest.fixture
def photos(tmp_path):
    return folder_of_people(tmp_path / "photos", people=3, photos=1)


@pytest.fixture
def one_pass(photos, gallery):
    """Runs what is pending through a worker in this process, and commits it."""
    objects = open_objects(gallery)
    worker = PhotoWorker(ensure_gallery(objects, Settings.load(model="dlib")), None, Device.CPU, Settings.load().cache)

    def run(fault=None, meanwhile=lambda: None):
        source = faulty(fault)(str(photos), gallery)
        with Job(objects) as job, Pending(job.view, source, Labels(None, source.prefix)) as pending:
            batch = [photo for each in pending.rounds() for photo in each.photos]
            meanwhile()
            result = worker.process(Assignment(job.id, job.view, source), batch)
            job.commit([result.segment] if result.segment else [])
        return result

    return run


def statuses(gallery):
    return Counter(live(open_objects(gallery), "photos", "status"))


def test_a_photo_that_failed_for_a_passing_reason_is_tried_again(one_pass, gallery):
    one_pass(StorageError("connection reset"))
    assert statuses(gallery) == {"ok": 2, "failed": 1}
    assert one_pass().tally["processed"] == 1
    assert statuses(gallery) == {"ok": 3}
    assert view_of(open_objects(gallery)).snapshot.counted("failed") == {}


def test_a_changed_photo_keeps_its_faces_until_it_can_be_read(one_pass, photos, gallery):
    one_pass()
    before = live(open_objects(gallery), column="face_id")
    save(portrait(2, 2), photos / "p2/1.jpg")
    assert one_pass(StorageError("connection reset")).tally["failed.unreadable"] == 1
    assert live(open_objects(gallery), column="face_id") == before
    one_pass()
    assert len(set(live(open_objects(gallery), column="face_id")) - set(before)) == 1


def test_credentials_that_expire_in_mid_run_mark_no_photo(one_pass, gallery):
    with pytest.raises(CredentialsError):
        one_pass(CredentialsError("expired"))
    assert statuses(gallery) == {}


def test_a_photo_deleted_after_the_listing_is_not_a_failure(one_pass, photos, gallery):
    assert one_pass(meanwhile=(photos / "p2/1.jpg").unlink).tally["vanished"] == 1
    assert statuses(gallery) == {"ok": 2}


def test_a_source_that_the_worker_cannot_see_is_an_error(one_pass, photos):
    with pytest.raises(InputError, match="cannot see"):
        one_pass(meanwhile=lambda: photos.rename(photos.with_name("unmounted")))


def test_a_slow_batch_hands_back_what_it_has_not_started(one_pass, gallery, monkeypatch):
    monkeypatch.setattr(photo_worker, "BATCH_SECONDS", 0)
    result = one_pass()
    assert (len(result.finished), len(result.unfinished), statuses(gallery)) == (1, 2, {"ok": 1})


@pytest.mark.parametrize("fault", ["crash", pytest.param("hang", marks=pytest.mark.slow)])
@pytest.mark.parametrize("on_ray", [False, True])
def test_a_photo_that_takes_its_actor_down_fails_alone(local_ray, photos, gallery, monkeypatch, fault, on_ray):
    monkeypatch.setattr("workers.ingest.actors._needs_ray", lambda _: on_ray)
    monkeypatch.setattr(ingest_module, "Source", faulty(fault))
    monkeypatch.setattr("workers.ingest.actors.BATCH_SECONDS", 0)
    monkeypatch.setenv("FACEDEX_PHOTO_TIMEOUT", "3" if fault == "hang" else "60")
    summary = ingest(str(photos), Settings.load(model="dlib"))
    assert (summary.failures, summary.faces_accepted) == ({"crashed": 1}, 2)
    assert statuses(gallery) == {"ok": 2, "failed": 1}


def test_two_ingests_of_one_source_store_each_face_once(local_ray, photos, gallery, one_pass, monkeypatch):
    def overtaken(*arguments, real=ingest_module._work_through):
        one_pass(StorageError("connection reset"))  # the other run stores two photos and fails on the third
        real(*arguments)

    monkeypatch.setattr(ingest_module, "_work_through", overtaken)
    assert ingest(str(photos), Settings.load()).photos_processed == 1
    assert live(open_objects(gallery)) == sorted(map(str, photos.rglob("*.jpg")))
