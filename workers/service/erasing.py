"""Erasing: what a user's request covers, its preview, its audit row, and a receipt that says what may remain."""

import logging
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from index.gallery import erasure
from index.gallery.audit import audit_command
from index.gallery.erasure import Erased, Target
from index.objects.interface import Objects
from index.objects.opening import open_gallery
from index.people.finding import find_person, ids_of, no_identity
from index.people.likeness import as_hits, deleted_hits, grouped_with, probes_among, same_person_as
from index.people.roll import Roll
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.sources.labels import identity_name
from index.tables.job import Job
from index.tables.keys import person_text
from index.tables.view import View
from schemas.errors import FacedexError, NotFoundError, UnconfirmedError
from schemas.results import Appearance, Hit, Receipt
from schemas.settings import Settings
from workers.service.searching import Audit, main_vectors, names_of, stored_spellings
from workers.service.session import Session

_DOUBTFUL_PROBES = 4  # what may remain is listed with at most this many times the usual share of false alarms
_MOST_IN_A_COMMAND = 50  # face ids, or people

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """An erasure as a user asks for it. Exactly one of the first five fields is set."""

    identity: str | None = None
    photo: str | None = None
    faces: Sequence[str] = ()
    person: str | None = None
    like: Sequence[str | bytes] = ()
    confirmed: bool = False
    dry_run: bool = False

    @property
    def is_preview(self) -> bool:
        """A guess is never acted on without a confirmation."""
        return self.dry_run or (bool(self.person or self.like) and not self.confirmed)


def target_of(identity: str | None, photo: str | None, faces: Sequence[str], confirmed: bool) -> Target:
    """From a name, a path or face ids as a user gives them."""
    name = identity_name(identity or "")
    return Target([name] if name else [], stored_spellings(photo or ""), faces, confirmed)


def erase_here(session: Session, settings: Settings, request: Request) -> Receipt:
    """Preview or erase from this process, under the user's own name."""
    objects = open_gallery(settings)

    @contextmanager
    def newest() -> Iterator[Searcher]:
        with session.searcher(View.latest(objects), settings) as searcher:
            yield searcher

    view, likely = View.latest(objects), list[Hit]()
    target = target_of(request.identity, request.photo, request.faces, request.confirmed)
    has_person = bool(target.identities and ids_of(view, target.identities[0])[0])
    place = ["--gallery", objects.uri]
    if request.like:
        with newest() as searcher:
            target, likely = _like(session, settings, searcher, request.like)
    elif request.person or (has_person and request.confirmed):
        with newest() as searcher:
            target, likely = whole_person(
                searcher, identity_name(request.person or target.identities[0]), settings.fpir
            )

    if request.is_preview or (request.like and not target.faces):
        receipt = preview(view, target, request, likely, place)
    else:
        try:
            receipt = erase(objects, target, settings.fpir, partial(audit_command, objects, "erase"), newest, place)
        except UnconfirmedError as error:
            if not has_person:
                raise
            raise UnconfirmedError(f"{error} --yes also erases all that is grouped with them: see --dry-run.") from None
        receipt.faces_not_found = sorted(set(request.faces) - set(receipt.face_ids))
    return receipt


def erase(
    objects: Objects,
    target: Target,
    fpir: float,
    audit: Audit,
    searcher_after: Callable[[], AbstractContextManager[Searcher]],
    place: Sequence[str] = (),
) -> Receipt:
    """`searcher_after` opens a snapshot that has the erasure, in which the person's other faces are looked for.

    `place` has the flags that name the gallery in the receipt's command.
    """
    with Job(objects) as job:
        named = [person for name in target.identities for person in ids_of(job.view, name)[0]]
        erased = erasure.erase(job, target)
        _require_found(job.view, target, erased)
    receipt = _receipt(erased)
    audit(receipt.face_ids)
    try:
        with searcher_after() as searcher:
            if searcher.snapshot.fingerprint == job.head.fingerprint:  # a new model may still be loading
                _add_remains(receipt, erased, named, searcher, fpir, place)
    except FacedexError as error:
        logger.warning("The erasure is done, but other appearances were not looked for. %s", error)
    return receipt


def whole_person(searcher: Searcher, who: str, fpir: float) -> tuple[Target, list[Hit]]:
    """A person's name, every face of their groups, and the other faces that match those."""
    people, name = ids_of(searcher.view, who)
    if not people:
        find_person(searcher.view, who)  # raises, and offers near spellings
    faces, hits = same_person_as(searcher, people, fpir)
    return Target([name] if name else [], faces=faces, confirmed=True), hits


def _like(
    session: Session, settings: Settings, searcher: Searcher, photos: Sequence[str | bytes]
) -> tuple[Target, list[Hit]]:
    """Every face that matches a photo's main face, and the groups that the face would join."""
    probes = main_vectors(session, settings, searcher.snapshot, photos)
    for name, penalty in zip(names_of(photos), searcher.matcher.readability.penalties(probes).tolist(), strict=True):
        if math.isinf(penalty):
            logger.warning("The face in %s is too poor to match anything but its own copies. Use a better one.", name)
    hits: dict[str, Hit] = {}
    faces: dict[str, None] = {}
    names: set[str] = set()
    for probe in probes:
        matches = searcher.matches(probe[None], settings.fpir, Filter(exhaustive=True))
        members, whole = grouped_with(searcher, probe, [hit.face_id for hit in matches])
        hits |= {hit.face_id: hit for hit in deleted_hits(searcher, probe[None], settings.fpir)}
        faces |= dict.fromkeys([hit.face_id for hit in matches] + [member.face_id for member in members])
        names |= whole
    likely = sorted(
        [*as_hits(searcher, list(faces), probes, settings.fpir), *hits.values()], key=lambda hit: -hit.score
    )
    return Target(sorted(names), faces=list({**faces, **hits}), confirmed=True), likely


def preview(view: View, target: Target, request: Request, likely: list[Hit], place: Sequence[str]) -> Receipt:
    erased = erasure.rehearse(view, target)
    if not request.like:
        _require_found(view, target, erased)
    faces = sorted((Appearance(**face) for face in erased.faces), key=lambda face: (face.photo, face.face_id))
    flags = {"--identity": [request.identity], "--photo": [request.photo], "--person": [request.person]}
    flags |= {"--face": list(request.faces), "--like": list(names_of(request.like))}
    words = [word for flag, values in flags.items() for value in values if value for word in (flag, value)]
    confirms = request.confirmed or request.person or request.like
    command = shlex.join(["facedex", "erase", *words, *(["--yes"] if confirms else []), *place])
    shown = {"would_erase": faces, "likely_appearances": likely, "next_command": command if faces else None}
    receipt = _receipt(erased).model_copy(update={"preview": True, "faces_erased": 0, "face_ids": [], **shown})
    receipt.faces_not_found = sorted(set(request.faces) - {face.face_id for face in faces})
    return receipt


def _receipt(erased: Erased) -> Receipt:
    return Receipt(
        faces_erased=len(erased.faces),
        face_ids=sorted(face["face_id"] for face in erased.faces),
        identities=sorted({face["identity"] for face in erased.faces} - {None}),
        source_photos=sorted({record.photo for record in erased.records if not record.deleted}),
        photos_still_listed=sorted(erased.still_listed),
        likely_appearances=[],
    )


def _require_found(view: View, target: Target, erased: Erased) -> None:
    if erased.records or erased.unnamed:
        return
    if target.identities:
        raise no_identity(view, target.identities[0], ", so nothing was erased")
    described = f"photo {target.photos[0]}" if target.photos else "such face"
    raise NotFoundError(f"The gallery has no {described}, so nothing was erased.")


def _add_remains(
    receipt: Receipt, erased: Erased, named: list[int], searcher: Searcher, fpir: float, place: Sequence[str]
) -> None:
    """List the faces that were grouped with the erased faces or match them, and the command that erases those.

    `named` has the people who had the erased names.
    """
    roll = Roll(searcher.view)
    roll.load(people=[*named, *(face["member"]["person"] for face in erased.faces if face.get("member"))])
    probes = probes_among(erased.vectors(searcher.snapshot.recipe.dimension))
    hits = {hit.face_id: hit for hit in as_hits(searcher, list(roll.live), probes, fpir)}
    rate = fpir / max(1, len(probes) / _DOUBTFUL_PROBES)
    grouped = {member.face_id: member.person for member in roll.members}
    for hit in (*searcher.matches(probes, rate), *deleted_hits(searcher, probes, rate, grouped)):
        hits[hit.face_id] = hit
    receipt.likely_appearances = sorted(hits.values(), key=lambda hit: -hit.score)
    receipt.may_remain = len(hits)
    # Only an erased name says that a whole person was meant. For any other person, the command previews first.
    people = dict.fromkeys(grouped[hit.face_id] for hit in receipt.likely_appearances if hit.face_id in grouped)
    commands = [["--person", person_text(person), *["--yes"] * (person in named)] for person in people]
    if hits and not people:  # otherwise the receipts of those commands list what is left
        commands = [
            [word for hit in receipt.likely_appearances[:_MOST_IN_A_COMMAND] for word in ("--face", hit.face_id)]
        ]
    lines = (shlex.join(["facedex", "erase", *flags, *place]) for flags in commands[:_MOST_IN_A_COMMAND])
    receipt.next_command = "; ".join(lines) or None
