"""Any order of new faces, names, corrections, erasures and regroupings leaves what the user said in force."""

import shutil
import tempfile
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from benchmarks.synthetic import Faces
from index.gallery.erasure import Target, erase
from index.gallery.labelling import label_faces, name_person, rename_identity, take_out
from index.people.finding import find_person, person_or_none
from index.people.grouping import Grouper
from index.people.settling import settle_labels
from index.sources.rules import rules_of
from index.tables.job import Job
from index.upkeep.checking import check_gallery
from index.upkeep.cleaning import clean
from schemas.errors import NotFoundError, StorageError
from schemas.settings import Settings
from tests.galleries import add, create, traces, view_of
from tests.index.people.test_grouping import photos_of
from tests.index.test_machine import SEQUENCES, Faulty, Overtaken, faults
from tests.people import people_of

CENTRES = Faces(256).strangers(4)
picks, names = st.integers(0, 30), st.sampled_from(["x", "y", "Zoë Quist"])
troubles = st.none() | faults | st.just("overtaken")


class Machine(RuleBasedStateMachine):
    @initialize()
    def start(self):
        self.root = Path(tempfile.mkdtemp())
        self.objects = create(str(self.root / "gallery"), 256)
        self.count = 0
        self.together, self.apart = [], []  # sets of faces that were named together; pairs of a face and an id
        for human in range(3):
            self.add(human, 3, None, None)

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)

    def in_job(self, work, trouble):
        """A job that crashes is run again. One that another grouping overtakes has to succeed by itself."""
        objects = self.objects
        if trouble == "overtaken":
            objects = Overtaken(objects.root, lambda: self.add(3, 1, "w", None), 0)
        elif trouble:
            with suppress(StorageError), Job(Faulty(objects.root, *trouble)) as job:
                work(job)
            shutil.rmtree(objects.root / "leases", ignore_errors=True)
        with Job(objects) as job:
            with suppress(*[NotFoundError] * bool(trouble)):  # the first try may have done it
                work(job)
            settle_labels(job)

    def pick(self, number):
        faces = sorted(people_of(self.objects).values(), key=lambda face: face["photo"])
        return faces[number % len(faces)]

    def release(self, faces):
        """A later word on these faces outranks what was said before."""
        self.together = [each - faces for each in self.together]
        self.apart = [pair for pair in self.apart if pair[0] not in faces]

    def faces_in(self, person):
        return {face for face, row in people_of(self.objects).items() if row["person"] == person}

    @rule(human=st.integers(0, 2), count=st.integers(1, 3), name=st.none() | names, trouble=troubles)
    def add(self, human, count, name, trouble):
        vectors = photos_of(CENTRES[human], count, seed=self.count)
        add(self.objects, vectors, first=self.count, identities=name and [name] * count)
        self.count += count
        self.in_job(lambda job: Grouper(job, map).group_new(), trouble)

    @rule(trouble=troubles)
    def regroup(self, trouble):
        self.in_job(lambda job: Grouper(job, map).group_all(), trouble)

    @rule(number=picks, name=st.none() | names, trouble=troubles)
    def label(self, number, name, trouble):
        face = self.pick(number)["face_id"]
        self.in_job(lambda job: label_faces(job, [face], name), trouble)
        self.release({face})
        after = people_of(self.objects)[face]
        assert after["identity"] == name
        assert not name or after["name"] == name

    @rule(number=picks, name=names, trouble=troubles)
    def name(self, number, name, trouble):
        face = self.pick(number)
        faces = self.faces_in(face["person"])
        if face["name"] == "w":
            return
        self.in_job(lambda job: name_person(job, face["person"], name, confirmed=True), trouble)
        if not face["name"]:
            self.together.append(faces)
        assert people_of(self.objects)[face["face_id"]]["name"] == name or not face["identity"]
        assert find_person(view_of(self.objects), face["person"]).name == name

    @rule(old=names, new=names)
    def rename(self, old, new):
        with suppress(NotFoundError):
            self.in_job(lambda job: rename_identity(job, old, new, confirmed=True), None)
            assert old == new or old not in {face["name"] for face in people_of(self.objects).values()}

    @rule(number=picks, other=picks, trouble=troubles)
    def take_out(self, number, other, trouble):
        face, person = self.pick(number)["face_id"], self.pick(other)["person"]
        if self.faces_in(person) != {face}:
            self.in_job(lambda job: Grouper(job, map).regroup(take_out(job, [face], person)), trouble)
            self.release({face})
            self.apart.append((face, person))

    @rule(trouble=troubles)
    def erase_and_purge(self, trouble):
        if len(people_of(self.objects)) > sum(bool(face["identity"]) for face in people_of(self.objects).values()):
            self.in_job(lambda job: erase(job, Target(["Zoë Quist"], confirmed=True)), trouble)
            clean(self.objects, map, lambda a, b: None, Settings.load(grace=timedelta(0)))
            files = {str(path): path.read_bytes() for path in self.objects.root.rglob("*") if path.is_file()}
            has_rule = any(rule.label == "Zoë Quist" for rule in rules_of(view_of(self.objects)).rules)
            assert [file for file in traces(files, []) if not (has_rule and "aliases" in file)] == []
            assert check_gallery(self.objects, map).problems == []
            self.together = [each for each in self.together if self.named(each)]

    def named(self, faces):
        return {row["name"] for face, row in people_of(self.objects).items() if face in faces} - {None}

    @invariant()
    def the_users_word_holds(self):
        faces, view = people_of(self.objects), view_of(self.objects)
        assert all(face["person"] for face in faces.values())
        for each in self.together:
            assert len({faces[face]["person"] for face in each if face in faces}) <= 1
        for face, person in list(self.apart):
            found = person_or_none(view, person)
            if face in faces and found and found.person_id == faces[face]["person"]:
                assert faces[face]["said"]  # only a later name can put it back
                self.apart.remove((face, person))


def test_people_agree_with_what_users_said():
    run_state_machine_as_test(Machine, settings=settings(max_examples=SEQUENCES, stateful_step_count=14))
