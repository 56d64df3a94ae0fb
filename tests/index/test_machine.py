"""Any order of changes, with crashes, lost replies and overlapping jobs among them, leaves what a plain model says.

FACEDEX_TEST_SEQUENCES sets how many sequences are tried, for a long run.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from benchmarks.synthetic import unit
from flows.ingest import synchronise
from index.build.release import build_release
from index.gallery.erasure import Target, erase
from index.gallery.labelling import label_faces, rename_identity
from index.log.commits import Log
from index.objects.folder import Folder
from index.people.grouping import Grouper
from index.people.settling import settle_labels
from index.sources.labels import Labels
from index.sources.source import Source
from index.tables.job import Job
from index.upkeep.checking import check_gallery
from index.upkeep.cleaning import clean
from schemas.errors import NotFoundError, StorageError
from schemas.log import Recipe
from schemas.options import Quality
from schemas.settings import Settings
from tests.galleries import add, build, random_vectors, searcher, view_of
from tests.people import people_of
from tests.photos import encoded, portrait
from workers.models.gallery_pack import model_of
from workers.service.same_picture import same_picture
from workers.vision.packs import find_pack

SEQUENCES = int(os.environ.get("FACEDEX_TEST_SEQUENCES", 16))
PEOPLE = (1, 5, 9, 13)
BYSTANDERS = 80  # imported vectors, which make the index IVF-PQ
picture = cache(lambda person: encoded(portrait(person)))
paths, people, picks = st.sampled_from(["f/a.jpg", "f/b.jpg", "g/c.jpg"]), st.sampled_from(PEOPLE), st.integers(0, 5)
faults = st.tuples(st.sampled_from(["crash before", "crash after", "lost reply"]), st.integers(0, 12))
# The job is held just before one of its commits, while these others run from start to end.
others = st.lists(st.sampled_from(["erase", "ingest", "import", "reindex", "full", "cleanup"]), min_size=1, max_size=3)
troubles = st.none() | faults | st.tuples(others, st.integers(0, 2))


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


class Overtaken(Folder):
    """Calls `meanwhile` between preparing its nth commit and writing it."""

    def __init__(self, root, meanwhile, commits):
        super().__init__(root)
        self._meanwhile, self._left = meanwhile, commits

    def create(self, key, data):
        self._left -= 1
        if self._left == -1:
            self._meanwhile()
        return super().create(key, data)


class Machine(RuleBasedStateMachine):
    vectors = None

    @initialize(indexed=st.booleans())
    def start(self, indexed):
        self.root = Path(tempfile.mkdtemp())
        self.source = self.root / "photos"
        self.objects = Folder(self.root / "gallery")
        Log(self.objects).create(Recipe(model=model_of(find_pack("dlib")), dimension=128))
        self.files, self.live = {}, {}  # path: person, at the source and in the gallery
        self.recoverable = {}  # full path: person
        self.names, self.erased = {}, set()  # person: the name given by hand; people
        self.labels = {"f": "f", "g": "g"}  # folder: identity
        self.imported = 0
        if indexed:
            self.import_vectors(BYSTANDERS)
        for path, person in zip(("f/a.jpg", "g/c.jpg"), PEOPLE, strict=False):
            self.write(path, person)
        self.ingest(None, None, None)
        assert build(self.objects).index == ("ivf-pq" if indexed else "exact")

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)

    def attempt(self, work, trouble):
        """A job that is overtaken has to succeed by itself. One that crashes is run again."""
        if trouble and isinstance(trouble[0], list):
            work(Overtaken(self.objects.root, partial(self.run_others, trouble[0]), trouble[1]))
            return
        if trouble:
            with suppress(StorageError):
                work(Faulty(self.objects.root, *trouble))
            for lease in self.objects.root.glob("leases/*.json"):
                lease.write_text(json.dumps({**json.loads(lease.read_text()), "expires": 0}))
        work(self.objects)

    def in_job(self, work, trouble=None):
        def run(objects):
            with Job(objects) as job:
                work(job)

        self.attempt(run, trouble)

    def run_others(self, names):
        jobs = {
            "erase": lambda: self.erase(0, None),
            "ingest": lambda: self.ingest(None, None, None),
            "import": lambda: self.import_vectors(1),
            "reindex": lambda: self.reindex(False, None),
            "full": lambda: self.reindex(True, None),
            "cleanup": lambda: self.clean(self.objects, expire=False),
        }
        for name in names:
            jobs[name]()

    def write(self, path, person):
        (self.source / path).parent.mkdir(parents=True, exist_ok=True)
        (self.source / path).unlink(missing_ok=True)
        self.files.pop(path, None)
        if person:
            (self.source / path).write_bytes(picture(person))
            self.files[path] = person

    def import_vectors(self, count):
        typical = np.mean(list(self.vectors.values()), axis=0)
        add(self.objects, unit(typical + 0.6 * random_vectors(count, 128, self.imported)), first=self.imported)
        self.imported += count

    def stored(self):
        """The ids of each person's live faces."""
        parts = view_of(self.objects).scan("faces", ["face_id", "embedding"])
        faces = [face for rows in parts for face in rows.to_pylist()]
        found = {
            person: [face["face_id"] for face in faces if vector @ face["embedding"] > 0.999]
            for person, vector in self.vectors.items()
        }
        return {person: ids for person, ids in found.items() if ids}

    def clean(self, objects, expire):
        clean(objects, map, same_picture, Settings.load(grace=timedelta(0), recovery=timedelta(days=not expire)))

    def forget_names(self):
        known = {*self.live.values(), *self.recoverable.values()}
        self.names = {person: name for person, name in self.names.items() if person in known}

    @rule(path=paths, person=st.none() | people, trouble=troubles)
    def ingest(self, path, person, trouble):
        """After adding, replacing or deleting a file."""
        if path:
            self.write(path, person)
        source, allowed = Source(str(self.source)), Settings.load(allow_deletions=True)
        self.in_job(lambda job: synchronise(job, source, Labels("folders", source.prefix), allowed), trouble)
        self.recoverable |= {self.source / path: who for path, who in self.live.items() if path not in self.files}
        for path, who in self.files.items():
            if self.recoverable.get(self.source / path) == who:
                del self.recoverable[self.source / path]
        self.live = {path: who for path, who in self.files.items() if who not in self.erased}
        self.forget_names()

    @rule(old=paths, new=paths, trouble=troubles)
    def move_a_photo(self, old, new, trouble):
        if old in self.files and new not in self.files:
            self.write(new, self.files[old])
            self.ingest(old, None, trouble)

    @rule(trouble=troubles)
    def move_the_archive(self, trouble):
        self.source = self.source.rename(f"{self.source}+")
        self.ingest(None, None, trouble)

    @precondition(lambda self: self.live)
    @rule(number=picks, name=st.sampled_from(["x", "y"]), trouble=troubles)
    def label(self, number, name, trouble):
        ids = self.stored()
        person = sorted(ids)[number % len(ids)]
        if person not in self.recoverable.values():  # or the model would need a name for each record
            try:
                self.in_job(lambda job: label_faces(job, ids[person], name), trouble)
                self.names[person] = name
            except NotFoundError:
                assert person in self.erased

    @rule(folder=st.sampled_from("fg"), trouble=st.none() | faults)
    def rename(self, folder, trouble):
        def rename(job):
            with suppress(NotFoundError):  # a try that crashed may have done it
                rename_identity(job, self.labels[folder], new)
            settle_labels(job)

        new = f"{self.labels[folder]}'"
        if any(path[0] == folder for path in self.live):
            self.in_job(rename, trouble)
            self.labels[folder] = new

    @rule(number=picks, trouble=troubles)
    def erase(self, number, trouble):
        if stored := self.stored():
            person = sorted(stored)[number % len(stored)]
            self.in_job(lambda job: erase(job, Target(faces=stored[person][:1], confirmed=True)), trouble)
            self.erased.add(person)
            self.live = {path: who for path, who in self.live.items() if who != person}
            self.recoverable = {path: who for path, who in self.recoverable.items() if who != person}

    @rule(full=st.booleans(), trouble=troubles)
    def reindex(self, full, trouble):
        before = view_of(self.objects).snapshot
        self.in_job(lambda job: build_release(job, map, full), trouble)
        if full:
            assert set(view_of(self.objects).snapshot.release.shards).isdisjoint(before.release.shards)

    @rule(trouble=troubles)
    def regroup(self, trouble):
        self.in_job(lambda job: Grouper(job, map).group_all(), trouble)

    @rule(expire=st.booleans(), trouble=troubles)
    def cleanup(self, expire, trouble):
        self.attempt(partial(self.clean, expire=expire), trouble)
        if expire:
            self.recoverable = {}
            self.forget_names()
        if view_of(self.objects).snapshot.swept >= view_of(self.objects).snapshot.erased:
            erased = self.erased
        else:  # only a job that ran beside this one can have kept it from finishing the purge
            assert isinstance(trouble[0], list)
            erased = set()
        stored = b"".join(path.read_bytes() for path in self.objects.root.glob("data/*/*"))
        for kind in (np.float32, np.float16):
            assert not any(self.vectors[person][:8].astype(kind).tobytes() in stored for person in erased)
        assert check_gallery(self.objects, map).problems == []

    @invariant()
    def searches_agree_with_the_model(self):
        results = searcher(self.objects).search(np.stack([self.vectors[person] for person in PEOPLE]), 9, 0.01)
        for person, result in zip(PEOPLE, results, strict=True):
            exact = [hit for hit in result.hits if hit.score > 0.999]
            found = sorted((each.photo, hit.identity) for hit in exact for each in (hit, *(hit.copies or ())))
            own = [path for path, who in self.live.items() if who == person]
            assert found == sorted(
                (str(self.source / path), self.names.get(person, self.labels[path[0]])) for path in own
            )
        assert all(face["name"] == face["identity"] for face in people_of(self.objects).values() if face["identity"])
        assert sum(view_of(self.objects).snapshot.counted("photos").values()) == len(self.live) + self.imported


def test_the_gallery_agrees_with_a_model(no_ray, dlib, monkeypatch):
    for module in ("index.search.sizing", "index.upkeep.cleaning"):
        monkeypatch.setattr(f"{module}.EXACT_BELOW", BYSTANDERS)
    found = dlib.process(map(picture, PEOPLE), Quality.STANDARD)
    Machine.vectors = {person: faces.vectors[0] for person, faces in zip(PEOPLE, found, strict=True)}
    run_state_machine_as_test(Machine, settings=settings(max_examples=SEQUENCES, stateful_step_count=14))
