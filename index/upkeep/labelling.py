"""Setting, renaming and merging identities."""

from index.store.aliases import redirect
from index.store.draft import Draft
from index.store.job import Job
from index.store.segments import Edit
from index.store.view import View
from schemas.errors import NotFoundError
from schemas.summaries import LabelSummary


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


def rename_identity(job: Job, old: str, new: str) -> LabelSummary:
    """If `new` exists, this merges the two."""

    def plan(view: View) -> tuple[Edit, LabelSummary]:
        draft = Draft(view)
        records = draft.with_name(old)
        if not records:
            raise NotFoundError(f"The gallery has no identity {old!r}.")
        faces = [face for record in records for face in record.faces if face["identity"] == old]
        for face in faces:
            face["identity"] = new
        for record in records:
            if record.label == old:
                record.row["label"] = new
        redirect(draft, old, new)
        return draft.edit(), LabelSummary(identity=new, faces_labelled=len(faces) * (old != new))

    return job.apply(plan)
