"""Listing people, and the photos that show them."""

import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import TYPE_CHECKING

from index.gallery.audit import audit_command
from index.objects.opening import open_gallery
from index.people.finding import faces_of_person
from index.people.listing import list_people, list_photos
from index.sources.labels import identity_name
from index.sources.source import spellings
from index.tables.view import View
from schemas.errors import UsageError
from schemas.settings import Settings
from schemas.summaries import People, Photos

if TYPE_CHECKING:
    from workers.service.session import Session


def newest(settings: Settings) -> View:
    return View.latest(open_gallery(settings))


def people(settings: Settings, limit: int | None, unnamed: bool) -> People:
    if limit is not None and limit < 1:
        raise UsageError(f"--limit is {limit}. Give 1 or more.")
    return list_people(newest(settings), limit, unnamed)


def photos(
    view: View,
    who: Sequence[str],
    like: Sequence[Sequence[str]],
    after: str | date | None,
    before: str | date | None,
    prefix: str,
    faceless: bool = False,
    limit: int | None = None,
    cursor: str | None = None,
) -> Photos:
    """`like` has the faces of each further person who has to be in the photo."""
    first, stop = start_of(after, "--after"), start_of(before, "--before")
    if first and stop and first >= stop:
        raise UsageError(f"No date is from the start of {after} and before the start of {before}.")
    showing = [faces_of_person(view, identity_name(each)) for each in who]
    return list_photos(view, [*showing, *like], first, stop, spellings(prefix), faceless, limit, cursor)


def faces_like(session: Session, settings: Settings, probes: Sequence[str | bytes]) -> list[list[str]]:
    """The faces of each person among the probes' main faces. Probes that find the same faces are one person."""
    from index.people.likeness import grouped_with  # these load FAISS
    from workers.service.searching import main_vectors

    view = newest(settings)
    found: list[set[str]] = []
    with session.searcher(view, settings) as searcher:
        for probe in main_vectors(session, settings, view.snapshot, probes):
            matches = [hit.face_id for hit in searcher.matches(probe[None], settings.fpir)]
            members, _ = grouped_with(searcher, probe, matches)
            faces = {*matches, *(member.face_id for member in members if not member.deleted)}
            same = [each for each in found if 2 * len(each & faces) > min(len(each), len(faces))]
            found = [*(each for each in found if each not in same), faces.union(*same)]
    audit_command(view.objects, "photos", set().union(*found))
    return list(map(sorted, found))


def start_of(given: str | date | None, flag: str) -> datetime | None:
    """The first moment of an ISO year, month or day."""
    if not given:
        return None
    text = given.isoformat() if isinstance(given, date) else str(given).strip()
    if re.fullmatch(r"\d{4}(-\d\d)?", text):
        text = f"{text}-01-01"[:10]
    try:
        return datetime.fromisoformat(text).replace(tzinfo=None)
    except ValueError:
        raise UsageError(f"{flag} is {given!r}. Write a date as 2019, 2019-06 or 2019-06-30.") from None
