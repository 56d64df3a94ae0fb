"""Naming faces and people, renaming identities, and taking faces out of a person."""

from index.gallery.labelling import forget_rule, label_faces, name_person, rename_identity, take_out
from index.gallery.metadata import metadata_text, set_metadata
from index.objects.opening import open_gallery
from index.people.finding import faces_of_person, group_with_id, person_or_none
from index.people.listing import described
from index.sources.labels import identity_name
from index.sources.rules import rules_of
from index.tables.directory import Directory
from index.tables.job import Job
from index.tables.view import View
from schemas.api import IdentityChange
from schemas.errors import UsageError
from schemas.settings import Settings
from schemas.summaries import LabelSummary, Rules


def name_faces(settings: Settings, faces: list[str], name: str) -> LabelSummary:
    """An empty name takes the label away."""
    with Job(open_gallery(settings)) as job:
        return _with_people(job, label_faces(job, faces, identity_name(name) or None), faces)


def name_whole_person(settings: Settings, who: str, name: str, confirmed: bool) -> LabelSummary:
    """An empty name takes the name away, and the labels that gave it."""
    with Job(open_gallery(settings)) as job:
        faces = faces_of_person(job.view, identity_name(who))[:1]
        return _with_people(job, name_person(job, identity_name(who), identity_name(name) or None, confirmed), faces)


def take_out_of_person(settings: Settings, faces: list[str], merged: str | None, who: str) -> LabelSummary:
    """Take out the faces, or the group that had the id `merged`. They then join whichever other person they fit."""
    with Job(open_gallery(settings)) as job:
        faces = group_with_id(job.view, identity_name(merged)) if merged else faces
        taken_out = take_out(job, faces, identity_name(who))
        if taken_out and settings.grouping and not merged:
            from index.people.grouping import Grouper  # loads FAISS

            Grouper(job, map).regroup(taken_out)
        return _with_people(job, LabelSummary(identity=None, faces_labelled=0, faces_taken_out=len(taken_out)), faces)


def rename(settings: Settings, old: str, new: str, confirmed: bool) -> LabelSummary:
    if not identity_name(new):
        raise UsageError("--as needs a name. To remove a person, use `facedex erase`.")
    with Job(open_gallery(settings)) as job:
        summary = rename_identity(job, identity_name(old), identity_name(new), confirmed)
        person = person_or_none(View(job.objects, job.head), identity_name(new))
        return summary.model_copy(update={"people": [person] if person else []})


def change_identity(settings: Settings, name: str, change: IdentityChange, confirmed: bool) -> str:
    """Rename an identity, replace its metadata, or both. Returns its name afterwards."""
    if not change.model_fields_set:
        raise UsageError("Send `name`, `metadata` or both.")
    text = metadata_text(change.metadata)  # a refusal must come before the rename
    if "name" in change.model_fields_set:
        new = identity_name(change.name or "")
        if not new:
            raise UsageError("`name` is empty. To remove an identity, erase it.")
        if new != name:
            rename(settings, name, new, confirmed)
        name = new
    if "metadata" in change.model_fields_set:
        with Job(open_gallery(settings)) as job:
            set_metadata(job, name, text)
    return name


def _with_people(job: Job, summary: LabelSummary, faces: list[str]) -> LabelSummary:
    view = View(job.objects, job.head)
    return summary.model_copy(update={"people": described(view, Directory(view).people(faces))})


def rules(settings: Settings) -> Rules:
    return rules_of(View.latest(open_gallery(settings)))


def forget(settings: Settings, label: str) -> Rules:
    with Job(open_gallery(settings)) as job:
        return forget_rule(job, identity_name(label))
