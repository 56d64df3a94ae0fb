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
from schemas.arrays import Floats
from schemas.errors import NotFoundError, UnconfirmedError
from schemas.summaries import LabelSummary, Rules

_COMPARED = 500  # faces of each identity
_WRONG_MERGES = 0.001  # the share of strangers who would pass for the same person


def label_faces(job: Job, ids: list[str], name: str | None) -> LabelSummary:
    """Give these faces and their copies the identity `name`. None takes their identity away."""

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
    """Rename an identity. If `new` exists this is a merge, which must be `confirmed` unless their faces match."""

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
        aliases = draft.notes("aliases", [key_of(old)])[key_of(old)]
        made_rule = any(row["identity"] == new for row in aliases)
        labelled = len(faces) if old != new else 0
        return draft.edit(), LabelSummary(identity=new, faces_labelled=labelled, rule=rule if made_rule else None)

    return job.apply(plan)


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


def _require_alike(matcher: Matcher, old: str, faces: list[Row], new: str, theirs: list[Row]) -> None:
    """Raise unless most of the old identity's faces match most of the new identity's.

    One misfiled photo is therefore not enough for a merge.
    """
    a, b = _compared_vectors(faces), _compared_vectors(theirs)
    if not (len(a) and len(b)):
        return
    margins = a @ b.T - matcher.needed(a, b, _WRONG_MERGES, faces=1)
    matching = int((np.median(margins, axis=1) >= 0).sum())
    if 2 * matching <= len(a):
        raise UnconfirmedError(
            f"Nothing was merged: only {matching} of {len(a)} faces of {old!r} match {new!r}. "
            "To correct one photo, use --face ID."
        )


def _compared_vectors(faces: list[Row]) -> Floats:
    vectors = [face["embedding"] for face in faces if face["embedding"] is not None]
    return np.array(vectors[:_COMPARED])
