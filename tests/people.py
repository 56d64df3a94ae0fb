"""Reading who is who in a gallery, and what has to hold of that."""

from collections import defaultdict

from index.matching.calibration import recalibrate
from index.people.grouping import Grouper
from index.tables.directory import Directory
from index.tables.job import Job
from index.tables.keys import person_text
from tests.galleries import view_of


def group(objects, full=False):
    with Job(objects) as job:
        recalibrate(job, finished=True)
        grouper = Grouper(job, map)
        return grouper.group_all() if full else grouper.group_new()


def rows(view, table, columns):
    return [row for part in view.scan(table, columns) for row in part.to_pylist()]


def people_of(objects):
    """Each live face's row by its id, with `person`, `name` and what a user `said`. Fails unless the tables agree."""
    view = view_of(objects)
    faces = {face["face_id"]: face for face in rows(view, "faces", ["face_id", "photo", "identity", "rejected"])}
    deleted = {face["face_id"] for face in rows(view, "deleted_faces", ["face_id"])}
    columns = ["face_id", "group", "person", "name", "vouched", "pending", "deleted"]
    members, rosters = (rows(view, table, columns) for table in ("members", "rosters"))
    assert all(row["key"] == row["person"] for row in rosters)
    assert {row["serial"]: {**row, "key": 0} for row in members} == {
        row["serial"]: {**row, "key": 0} for row in rosters
    }
    assert {member["face_id"] for member in members if member["deleted"]} <= deleted
    live = [member for member in members if not member["deleted"]]
    assert len({member["face_id"] for member in live}) == len(live)
    names, named, homes = defaultdict(set), defaultdict(set), defaultdict(set)
    for member in live:
        assert not member["pending"]
        assert member["vouched"] or member["name"] == faces[member["face_id"]]["identity"]
        faces[member["face_id"]]["person"] = person_text(member["person"])
        faces[member["face_id"]]["said"] = member["name"]
        homes[member["group"]].add(member["person"])
        if member["name"]:
            names[person_text(member["person"])].add(member["name"])
            named[member["name"]].add(member["person"])
    assert all(len(each) == 1 for each in (*names.values(), *named.values(), *homes.values()))
    for face, person, name in zip(faces.values(), *Directory(view).of(list(faces)), strict=True):
        assert (person, name) == (face.setdefault("person", None), min(names[person], default=None))
        face["name"] = name
    return faces


def partition(objects):
    """The sets of photos of each person."""
    photos = defaultdict(set)
    for face in people_of(objects).values():
        photos[face["person"] or face["face_id"]].add(face["photo"])
    return {frozenset(each) for each in photos.values()}
