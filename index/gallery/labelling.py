"""What users say of faces and people: names, renames, merges, and "not this person"."""

import shlex
from collections import defaultdict
from dataclasses import replace

import numpy as np

from index.gallery.metadata import carry_metadata
from index.matching.matcher import Matcher
from index.people.finding import faces_of_person, find_person, no_identity, person_or_none
from index.people.settling import settle_labels
from index.sources.rules import redirect, rules_of
from index.tables import copies
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import key_of, keys_of, new_id
from index.tables.records import PhotoRecord, Row, rows_of
from index.tables.segments import Edit
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import NotFoundError, UnconfirmedError, UsageError
from schemas.summaries import LabelSummary, Rules
from schemas.tables import LEADS, Lead, table_of

_COMPARED = 500  # faces of each identity
_WRONG_MERGES = 0.001  # the share of strangers who would pass for the same person


def label_faces(job: Job, ids: list[str], name: str | None) -> LabelSummary:
    """Give these faces and their copies the identity `name`. None takes their identity away.

    A face that has this identity already is confirmed in it, and review no longer doubts it.
    """

    def plan(view: View) -> tuple[Edit, LabelSummary]:
        draft = Draft(view)
        faces = _with_copies(draft, ids)
        confirmed = {face["face_id"]: str(face["serial"]) for _, face in faces if name and face["identity"] == name}
        changed = sum(face["identity"] != name for _, face in faces)
        for record, face in faces:
            record.name(face, name)
            if not name and (member := face.get("member")):
                face["member"] = {**member, "vouched": False}
        edit, kinds = draft.edit(), np.full(len(confirmed), Lead.CONFIRMED, np.int8)
        leads = {"key": keys_of(confirmed), "kind": kinds, "a": list(confirmed), "b": list(confirmed.values())}
        edit = replace(edit, added={**edit.added, "leads": table_of(LEADS, leads)})
        return edit, LabelSummary(identity=name, faces_labelled=changed)

    summary = job.apply(plan)
    settle_labels(job, ids)
    return summary


def name_person(job: Job, who: str, name: str | None, confirmed: bool = False) -> LabelSummary:
    """Name a person, which merges them into any person of that name. None takes the name away, from every face.

    The most typical face gets the identity. The others are only vouched for: they stay guesses, but stay together.
    """
    old = find_person(job.view, who).name
    if name and (other := person_or_none(job.view, name)) and other.name != name:  # an id was given as the name
        if not other.name:
            raise UsageError(f"{name} is the id of a person who has no name. To merge two people, give both one name.")
        name = other.name
    if old and name:
        return rename_identity(job, old, name, confirmed)

    def plan(view: View) -> tuple[Edit, LabelSummary]:
        draft = Draft(view)
        found = [(record, face) for record, face in draft.faces(faces_of_person(view, who)) if not record.deleted]
        for _, face in found:
            if (member := face.get("member")) and not (name and face["identity"]):
                face["member"] = {**member, "name": name, "vouched": bool(name), "pending": True}
        labelled = [pair for pair in found if pair[1]["identity"]]
        doubt = None
        if name:
            faces = [face for _, face in found]
            labelled = _with_copies(draft, [_most_typical(faces)["face_id"]])
            theirs = rows_of(view.of_identities([name]), view.snapshot.recipe.dimension)
            if mismatch := _mismatch(Matcher.of(view), who, faces, name, theirs):
                undo = shlex.join(["facedex", "label", "--person", who, "--not", name])
                doubt = f"They are merged, but {mismatch}. To undo that: {undo}"
        for record, face in labelled:
            record.name(face, name)
        return draft.edit(), LabelSummary(identity=name, faces_labelled=len(labelled), doubt=doubt)

    summary = job.apply(plan)
    settle_labels(job)
    return summary


def take_out(job: Job, ids: list[str], who: str) -> list[str]:
    """Record that these faces and their copies are not this person. Returns the faces that were in the person."""

    def plan(view: View) -> tuple[Edit, list[str]]:
        draft, person = Draft(view), find_person(view, who)
        number, left = int(person.person_id, 16), []
        alone: dict[str, int] = defaultdict(new_id)  # for each face together with its copies
        faces = _with_copies(draft, ids)
        leaving = {face["face_id"] for _, face in faces}
        roster = view.lookup("rosters", np.array([number]), ["face_id", "group"]).to_pylist()
        staying = {number, *(row["group"] for row in roster if row["face_id"] not in leaving)}  # group ids
        for record, face in faces:
            member = face.get("member") or {}
            if person.name and face["identity"] == person.name:
                record.name(face, None)
            if member.get("person", number) == number:
                whole = member and member["group"] not in staying  # as when a merge is undone, which restores the id
                fresh = member["group"] if whole else alone[copies.group_of(face) or face["face_id"]]
                left += [face["face_id"]] if member else []
                member = {**member, "group": fresh, "person": fresh, "name": None, "vouched": False}
            apart = sorted({*(member.get("apart") or ()), number})
            face["member"] = {**member, "apart": apart, "pending": True, "deleted": False}
        return draft.edit(), left

    taken_out = job.apply(plan)
    settle_labels(job)
    return taken_out


def _with_copies(draft: Draft, ids: list[str]) -> list[tuple[PhotoRecord, Row]]:
    """The live faces with these ids and their copies, each once."""
    named = [(record, face) for record, face in draft.faces(ids) if not record.deleted]
    if unknown := set(ids) - {face["face_id"] for _, face in named}:
        raise NotFoundError(f"The gallery has no face {min(unknown)}. `facedex search` shows face ids.")
    both = (*named, *draft.with_copies(face for _, face in named))
    return list({face["face_id"]: (record, face) for record, face in both}.values())


def _most_typical(faces: list[Row]) -> Row:
    embedded = [face for face in faces if face["embedding"] is not None]
    if not embedded:
        return faces[0]
    vectors = np.array([face["embedding"] for face in embedded])
    return embedded[int((vectors @ vectors.mean(axis=0)).argmax())]


def rename_identity(job: Job, old: str, new: str, confirmed: bool = False) -> LabelSummary:
    """Rename an identity. If `new` exists this is a merge, which must be `confirmed` unless their faces match."""

    def plan(view: View) -> tuple[Edit, LabelSummary]:
        draft = Draft(view)
        records = draft.with_name(old)
        if not draft.rename_vouched(old, new) and not records:
            raise no_identity(view, old)
        faces = [face for record in records for face in record.faces if face["identity"] == old]
        if not confirmed and old != new:
            theirs = [face for record in draft.with_name(new) for face in record.faces if face["identity"] == new]
            if mismatch := _mismatch(Matcher.of(view), old, faces, new, theirs):
                raise UnconfirmedError(f"Nothing was merged: {mismatch}. To correct one photo, use --face ID.")
        for face in faces:
            face["identity"] = new
        for record in records:
            if record.label == old:
                record.row["label"] = new
            for face in record.faces:
                if face["label"] == old:
                    face["label"] = new
        redirect(draft, old, new)
        carry_metadata(draft, old, new)
        rule = (
            f"From now on, a folder or CSV row that says {old!r} means {new!r}. "
            f"To end that: facedex label --forget {shlex.quote(old)}"
        )
        aliases = draft.notes("aliases", [key_of(old)])[key_of(old)]
        made_rule = any(row["identity"] == new for row in aliases)
        labelled = len(faces) if old != new else 0
        return draft.edit(), LabelSummary(identity=new, faces_labelled=labelled, rule=rule if made_rule else None)

    summary = job.apply(plan)
    settle_labels(job)
    return summary


def forget_rule(job: Job, label: str) -> Rules:
    """Remove the rule for a label, and return the rules that remain.

    The next ingest that gives photos this label applies it to them again.
    """

    def plan(view: View) -> tuple[Edit, None]:
        draft = Draft(view)
        rows = draft.notes("aliases", [key_of(label)])[key_of(label)]
        if not rows:
            raise NotFoundError(f"There is no rule for {label!r}. `facedex label --rules` lists them.")
        rows.clear()
        return draft.edit(), None

    job.apply(plan)
    return rules_of(View(job.objects, job.head))


def _mismatch(matcher: Matcher, old: str, faces: list[Row], new: str, theirs: list[Row]) -> str | None:
    """None if most of the old identity's faces match most of the new identity's, and otherwise how few do.

    One misfiled photo is therefore not enough for a merge.
    """
    a, b = _compared_vectors(faces), _compared_vectors(theirs)
    if not (len(a) and len(b)):
        return None
    margins = a @ b.T - matcher.needed(a, b, _WRONG_MERGES, faces=1)
    matching = int((np.median(margins, axis=1) >= 0).sum())
    return f"only {matching} of {len(a)} faces of {old!r} match {new!r}" if 2 * matching <= len(a) else None


def _compared_vectors(faces: list[Row]) -> Floats:
    vectors = [face["embedding"] for face in faces if face["embedding"] is not None]
    return np.array(vectors[:_COMPARED])
