"""Any order of changes, with crashes and lost replies among them, leaves what a plain model says."""

import json
import shutil
import tempfile
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from flows.ingest import synchronise
from index.search.build import build_release
from index.store.folder import Folder
from index.store.job import Job
from index.store.labels import Labels
from index.store.log import Log
from index.store.sources import Source
from index.upkeep.checking import check_gallery
from index.upkeep.cleaning import clean
from index.upkeep.erasure import Target, erase
from index.upkeep.labelling import label_faces
from schemas.errors import StorageError
from schemas.log import Recipe
from schemas.options import Quality
from schemas.settings import Settings
from tests.galleries import searcher, view_of
from tests.photos import encoded, portrait
from workers.enrolment import model_of
from workers.likeness import same_picture
from workers.vision.packs import find_pack

PEOPLE = (1, 5, 9, 13)
picture = cache(lambda person: encoded(portrait(person)))
faults = st.none() | st.tuples(st.sampled_from(["crash before", "crash after", "lost reply"]), st.integers(0, 12))
paths, people, picks = st.sampled_from(["a.jpg", "b.jpg", "c.jpg"]), st.sampled_from(PEOPLE), st.integers(0, 5)


class Faulty(Folder):
    """Fails at its nth write. After a crash every write fails, as a dead process makes none."""

    def __init__(self, root, kind, writes):
        super().__init__(root)
        self._kind, self._left = kind, writes

    def _write(self, *arguments):
        self._failing(super()._write, arguments)

    def delete(self, *arguments):
        self._failing(super().delete, arguments)

    def _failing(self, write, arguments):
        left, self._left = self._left, self._left - 1
        if left > 0 or self._kind == "lost reply" or (left, self._kind) == (0, "crash after"):
            write(*arguments)
        if left == 0 or (left < 0 and self._kind != "lost reply"):
            raise StorageError(self._kind)


class Machine(RuleBasedStateMachine):
    vectors = None

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        (self.root / "photos").mkdir()
        self.objects = Folder(self.root / "gallery")
        Log(self.objects).create(Recipe(model=model_of(find_pack("dlib")), dimension=128))
        self.files, self.live = {}, {}  # path: person, at the source and in the gallery
        self.names, self.recoverable, self.erased = {}, {}, set()  # person: name; path: person; people
        for path, person in zip("ab", PEOPLE, strict=False):
            self.write(f"{path}.jpg", person)
        self.ingest(None, None, None)

    def teardown(self):
        shutil.rmtree(self.root)

    def attempt(self, work, fault):
        """With the fault first, and then as the next run would."""
        if fault:
            with suppress(StorageError):
                work(Faulty(self.objects.root, *fault))
            for lease in self.objects.root.glob("leases/*.json"):
                lease.write_text(json.dumps({**json.loads(lease.read_text()), "expires": 0}))
        work(self.objects)

    def in_job(self, work, fault):
        def run(objects):
            with Job(objects) as job:
                work(job)

        self.attempt(run, fault)

    def write(self, path, person):
        (self.root / "photos" / path).unlink(missing_ok=True)
        self.files.pop(path, None)
        if person:
            (self.root / "photos" / path).write_bytes(picture(person))
            self.files[path] = person

    def ids(self, person):
        rows = (row for rows in view_of(self.objects).scan("faces", ["photo", "face_id"]) for row in rows.to_pylist())
        return [row["face_id"] for row in rows if self.live[Path(row["photo"]).name] == person]

    def pick(self, number):
        return sorted(self.live.values())[number % len(self.live)]

    def forget_names(self):
        self.names = {
            p: name for p, name in self.names.items() if p in {*self.live.values(), *self.recoverable.values()}
        }

    @rule(path=paths, person=st.none() | people, fault=faults)
    def ingest(self, path, person, fault):
        """After adding, replacing or deleting a file."""
        if path:
            self.write(path, person)
        source, allowed = Source(str(self.root / "photos")), Settings.load(allow_deletions=True)
        self.in_job(lambda job: synchronise(job, source, Labels(None, source.prefix), allowed), fault)
        self.recoverable |= {path: person for path, person in self.live.items() if path not in self.files}
        self.recoverable = {path: person for path, person in self.recoverable.items() if self.files.get(path) != person}
        self.live = {path: person for path, person in self.files.items() if person not in self.erased}
        self.forget_names()

    @precondition(lambda self: self.live)
    @rule(number=picks, name=st.sampled_from(["x", "y"]), fault=faults)
    def label(self, number, name, fault):
        person = self.pick(number)
        if person not in self.recoverable.values():  # or the model would need a name for each record
            self.in_job(lambda job: label_faces(job, self.ids(person), name), fault)
            self.names[person] = name

    @precondition(lambda self: self.live)
    @rule(number=picks, fault=faults)
    def erase(self, number, fault):
        person = self.pick(number)
        target = Target(faces=self.ids(person)[:1])
        self.in_job(lambda job: erase(job, target), fault)
        self.erased.add(person)
        self.live, self.recoverable = (
            {p: who for p, who in d.items() if who != person} for d in (self.live, self.recoverable)
        )

    @rule(fault=faults)
    def reindex(self, fault):
        self.in_job(lambda job: build_release(job, map), fault)

    @rule(expire=st.booleans(), fault=faults)
    def cleanup(self, expire, fault):
        chosen = Settings.load(grace=timedelta(0), recovery=timedelta(days=not expire))
        self.attempt(lambda objects: clean(objects, map, same_picture, chosen), fault)
        if expire:
            self.recoverable = {}
            self.forget_names()
        stored = b"".join(path.read_bytes() for path in self.objects.root.glob("data/*/*"))
        assert not any(self.vectors[person][:4].tobytes() in stored for person in self.erased)
        assert check_gallery(self.objects, map).problems == []

    @invariant()
    def searches_agree_with_the_model(self):
        for person, result in zip(
            PEOPLE, searcher(self.objects).search(np.stack([self.vectors[p] for p in PEOPLE]), 9, 0.01), strict=True
        ):
            exact = [hit for hit in result.hits if hit.score > 0.999]
            found = sorted(
                (Path(each.photo).name, hit.identity) for hit in exact for each in (hit, *(hit.copies or ()))
            )
            assert found == sorted((path, self.names.get(person)) for path, who in self.live.items() if who == person)


def test_the_gallery_agrees_with_a_model(no_ray, dlib):
    found = dlib.process(map(picture, PEOPLE), Quality.STANDARD)
    Machine.vectors = {person: faces.vectors[0] for person, faces in zip(PEOPLE, found, strict=True)}
    run_state_machine_as_test(Machine, settings=settings(max_examples=12, stateful_step_count=12))
