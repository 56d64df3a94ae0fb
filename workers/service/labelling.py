"""Naming faces, and renaming identities."""

from index.gallery.labelling import forget_rule, label_faces, rename_identity
from index.objects.opening import open_gallery
from index.sources.labels import identity_name
from index.sources.rules import rules_of
from index.tables.job import Job
from index.tables.view import View
from schemas.errors import UsageError
from schemas.settings import Settings
from schemas.summaries import LabelSummary, Rules


def name_faces(settings: Settings, faces: list[str], name: str) -> LabelSummary:
    """An empty name takes the label away."""
    with Job(open_gallery(settings)) as job:
        return label_faces(job, faces, identity_name(name) or None)


def rename(settings: Settings, old: str, new: str, confirmed: bool) -> LabelSummary:
    if not identity_name(new):
        raise UsageError("--as needs a name. To remove a person, use `facedex erase`.")
    with Job(open_gallery(settings)) as job:
        return rename_identity(job, identity_name(old), identity_name(new), confirmed)


def rules(settings: Settings) -> Rules:
    return rules_of(View.latest(open_gallery(settings)))


def forget(settings: Settings, label: str) -> Rules:
    with Job(open_gallery(settings)) as job:
        return forget_rule(job, identity_name(label))
