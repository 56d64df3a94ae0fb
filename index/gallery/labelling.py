"""Setting, renaming and merging identities."""

import shlex

import numpy as np

from index.matching.matcher import Matcher
from index.sources.rules import redirect, rules_of
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import key_of
from index.tables.records import Row
from index.tables.segments import Edit
from index.tables.view import View
from schemas.errors import NotFoundError, UnconfirmedError
from schemas.summaries import LabelSummary, Rules

_COMPARED = 500  # faces of each identity
_WRONG_MERGES = 0.001  # the share of strangers who would pass for the same person


def label_faces(job: Job, ids: list[str], name: str | None) -> LabelSummary:
    """A face takes its copies along. None takes the label away."""

    def plan(view: View) -> tuple[Edit, LabelSummary]:
        draft = Draft(view)
        named = [(record, face) for record, face in draft.faces(ids) if not record.deleted]
        if unknown := set(ids) - {face["face_id"] for _, face in named}:
            raise NotFoundError(f"The gallery has no face {min(unknown)}. `facedex search --json` shows face ids.")
        changed = 0
        for record, face in (*named, *draft.with_copies(face for _, face in named)):
            changed += face["identity"] != name
            record.name(face, name)
        return draft.edit(), LabelSummary(identity=name, faces_labelled=changed)

    return job.apply(plan)


def rename_identity(job: Job, old: str, new: str, confirmed: bool = False) -> LabelSummary:
    """If `new` exists, this merges the two, which has to be `confirmed` unless their faces match."""

    def plan(view: View) -> tuple[Edit, LabelSummary]:
        draft = Draft(view)
        records = draft.with_name(old)
        if not records:
            raise NotFoundError(f"The gallery has no identity {old!r}.")
        faces = [face for record in records for face in record.faces if face["identity"] == old]
        if not confirmed and old != new:
            theirs = [face for record in draft.with_name(new) for face in record.faces if face["identity"] == new]
            _require_alike(Matcher.of(view), old, faces, new, theirs)
        for face in faces:
            face["identity"] = new
        for record in records:
            if record.label == old:
                record.row["label"] = new
        redirect(draft, old, new)
        rule = (
            f"From now on, a folder or CSV row that says {old!r} means {new!r}. "
            f"To end that: facedex label --forget {shlex.quote(old)}"
        )
        made = any(row["identity"] == new for row in draft.notes("aliases", [key_of(old)])[key_of(old)])
        labelled = len(faces) * (old != new)
        return draft.edit(), LabelSummary(identity=new, faces_labelled=labelled, rule=rule if made else None)

    return job.apply(plan)


def forget_rule(job: Job, label: str) -> Rules:
    """Returns the rules that remain. The next ingest that gives photos this label applies it to them again."""

    def plan(view: View) -> tuple[Edit, None]:
        draft = Draft(view)
        if not (rows := draft.notes("aliases", [key_of(label)])[key_of(label)]):
            raise NotFoundError(f"There is no rule for {label!r}. `facedex label --rules` lists them.")
        rows.clear()
        return draft.edit(), None

    job.apply(plan)
    return rules_of(View(job.objects, job.head))


def _require_alike(matcher: Matcher, old: str, faces: list[Row], new: str, theirs: list[Row]) -> None:
    """Most of the old identity's faces must match most of the new one's. One misfiled photo is not enough."""
    a, b = (
        np.array([face["embedding"] for face in each if face["embedding"] is not None][:_COMPARED])
        for each in (faces, theirs)
    )
    if not (len(a) and len(b)):
        return
    matching = int((np.median(a @ b.T - matcher.needed(a, b, _WRONG_MERGES, faces=1), axis=1) >= 0).sum())
    if 2 * matching <= len(a):
        raise UnconfirmedError(
            f"Nothing was merged: only {matching} of {len(a)} faces of {old!r} match {new!r}. "
            "To correct one photo, use --face ID."
        )
