"""The commands that correct a gallery and keep it true."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flows.cli.options import DeviceFlag, Fpir, Gallery, Json, Model
from flows.cli.output import show
from schemas.errors import FacedexError, GalleryError, NotFoundError, UnconfirmedError, UsageError

if TYPE_CHECKING:
    from schemas.results import Hit, Receipt
    from schemas.settings import Settings

Faces = Annotated[list[str] | None, Option("--face", metavar="ID", help="A face id. May be repeated.")]

logger = logging.getLogger(__name__)


def label(
    name: Annotated[
        str | None, Option("--as", metavar="NAME", help="The identity. With --face, '' takes the label away.")
    ] = None,
    face: Faces = None,
    identity: Annotated[str | None, Option(metavar="OLD", help="Rename this identity, or merge it into NAME.")] = None,
    yes: Annotated[bool, Option("--yes", help="Merge two identities even though their faces do not match.")] = False,
    rules: Annotated[bool, Option("--rules", help="List the rules that renames have made for later ingests.")] = False,
    forget: Annotated[str | None, Option(metavar="OLD", help="Remove the rule for this name.")] = None,
    gallery: Gallery = None,
    json: Json = False,
) -> None:
    """Set, rename or merge identities. A later ingest does not undo this."""
    from index.gallery.labelling import forget_rule, label_faces, rename_identity
    from index.objects.opening import open_gallery, open_objects
    from index.sources.labels import identity_name
    from index.sources.rules import rules_of
    from index.tables.job import Job
    from index.tables.view import View
    from schemas.settings import Settings

    if sum(map(bool, (face, identity, rules, forget))) != 1:
        raise UsageError("Give either --face ID, --identity OLD, --rules or --forget OLD.")
    if (name is None) != bool(rules or forget):
        raise UsageError("--as NAME goes with --face or --identity, and each of those needs it.")
    name = identity_name(name or "")
    if identity and not name:
        raise UsageError("--as needs a name. To remove a person, use `facedex erase`.")
    location = Settings.load(gallery=gallery).gallery
    if rules:
        show(rules_of(View.latest(open_gallery(Settings.load(gallery=location)))), json)
        return
    with Job(open_objects(location)) as job, _confirmed_by_yes():
        if face:
            show(label_faces(job, face, name or None), json)
        elif identity:
            show(rename_identity(job, identity_name(identity), name, yes), json)
        else:
            show(forget_rule(job, identity_name(forget or "")), json)


def erase(
    identity: Annotated[str | None, Option(metavar="NAME", help="All faces of this identity.")] = None,
    photo: Annotated[str | None, Option(metavar="URI", help="All faces in this photo.")] = None,
    face: Faces = None,
    like: Annotated[str | None, Option(metavar="PHOTO", help="All faces that match this photo's main face.")] = None,
    yes: Annotated[
        bool, Option("--yes", help="Erase the matches of --like, and copies that have another identity.")
    ] = False,
    fpir: Fpir = None,
    gallery: Gallery = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Remove people from answers now, and for good. `cleanup` then purges their bytes."""
    if sum(map(bool, (identity, photo, face, like))) != 1:
        raise UsageError("Give one of --identity, --photo, --face and --like.")
    from index.gallery import erasure
    from index.gallery.audit import audit_command
    from index.objects.opening import open_gallery
    from index.sources.labels import identity_name
    from index.sources.source import spellings
    from index.tables.job import Job
    from schemas.settings import Settings
    from workers.service.erasing import receipt_for, require_found
    from workers.service.opening import open_searcher

    settings = Settings.load(gallery=gallery, model=model, device=device, fpir=fpir)
    if like:
        hits = _lookalikes(like, settings)
        if not yes or not hits:
            show(_nothing_erased(hits), json)
            logger.info("Nothing was erased.%s", " Add --yes to erase these faces." if hits else "")
            return
        face = [hit.face_id for hit in hits]
    target = erasure.Target([identity_name(identity)] if identity else [], spellings(photo or ""), face or [], yes)
    with Job(open_gallery(settings)) as job:
        with _confirmed_by_yes():
            erased = erasure.erase(job, target)
        require_found(erased, f"identity {identity!r}" if identity else f"photo {photo}" if photo else "such face")
        audit_command(job.objects, "erase", (each["face_id"] for each in erased.faces))
        job.refresh()
        try:
            with open_searcher(job.view, settings) as searcher:
                receipt = receipt_for(erased, searcher, settings.fpir)
        except FacedexError as error:
            logger.warning("The erasure is done, but other appearances were not looked for. %s", error)
            receipt = receipt_for(erased, None, settings.fpir)
    show(receipt, json)
    if unknown := set(face or ()) - set(receipt.face_ids):
        raise NotFoundError(f"The gallery has no face {min(unknown)}; the others were erased.")
    logger.info("They are out of every answer. To purge the stored bytes now: facedex cleanup --grace 0s")


def cleanup(
    dry_run: Annotated[bool, Option("--dry-run", help="Report what a real run would do, and change nothing.")] = False,
    unseen_for: Annotated[
        str | None,
        Option(metavar="365d", help="Erase identities that were not enrolled, labelled or matched in this time."),
    ] = None,
    grace: Annotated[
        str | None, Option(metavar="1h", help="How long replaced files stay for running readers. 0s purges now.")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="Let --unseen-for erase more than a fifth of the identities.")] = False,
    gallery: Gallery = None,
    json: Json = False,
) -> None:
    """Fold duplicates, review labels, purge erased and replaced faces, and delete unused files."""
    from flows.cleanup import cleanup as flow
    from flows.cleanup import require_retention_done
    from flows.runtime.steps import start

    summary = start(flow, gallery, dry_run, unseen_for, grace, yes)
    show(summary, json)
    if not summary.erasures_purged:
        logger.info(
            "Erased faces are still in files that the grace time, a job or a query worker holds. Run this again later."
        )
    require_retention_done(summary)


def check(gallery: Gallery = None, json: Json = False) -> None:
    """Verify every file against the log."""
    from concurrent.futures import ThreadPoolExecutor

    from index.objects.opening import open_gallery
    from index.upkeep.checking import check_gallery
    from schemas.settings import Settings

    settings = Settings.load(gallery=gallery)
    with ThreadPoolExecutor() as threads:
        summary = check_gallery(open_gallery(settings), threads.map)
    show(summary, json)
    if not summary.ok:
        raise GalleryError(f"The gallery has {len(summary.problems)} problem(s).")


@contextmanager
def _confirmed_by_yes() -> Iterator[None]:
    try:
        yield
    except UnconfirmedError as error:
        raise UnconfirmedError(f"{error}\nAdd --yes to go ahead.") from None


def _lookalikes(photo: str, settings: "Settings") -> list["Hit"]:
    from index.objects.opening import open_gallery
    from index.tables.view import View
    from workers.service.erasing import lookalikes
    from workers.service.opening import open_searcher
    from workers.service.probes import Probes, main_vector

    view = View.latest(open_gallery(settings))
    (faces,) = Probes(view.snapshot.recipe, settings).of_files([photo])
    with open_searcher(view, settings) as searcher:
        vector = main_vector(photo, faces)
        if math.isinf(searcher.matcher.readability.penalties(vector[None])[0]):
            logger.warning(
                "The face in %s is too poor to match anything but its own copies. Use a better photo.", photo
            )
        return lookalikes(searcher, vector, settings.fpir)


def _nothing_erased(hits: list["Hit"]) -> "Receipt":
    from schemas.results import Receipt

    return Receipt(
        faces_erased=0, face_ids=[], identities=[], source_photos=[], photos_still_listed=[], likely_appearances=hits
    )
