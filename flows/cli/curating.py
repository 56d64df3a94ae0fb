"""The commands that correct a gallery and keep it true."""

import logging
from typing import Annotated, Any

from typer import Context, Option

from flows.api import Gallery
from flows.cli.options import DeviceFlag, Fpir, GalleryFlag, Json, Model, probes_of
from flows.cli.output import show
from schemas.errors import GalleryError, NotFoundError

Faces = Annotated[list[str] | None, Option("--face", metavar="ID", help="A face id. May be repeated.")]

logger = logging.getLogger(__name__)


def label(
    name: Annotated[
        str | None,
        Option("--as", metavar="NAME", help="The identity. With --face or --person, '' takes the label away."),
    ] = None,
    face: Faces = None,
    person: Annotated[
        str | None, Option(metavar="WHO", help="Name this person, by id or name. A name in use merges them.")
    ] = None,
    not_: Annotated[
        str | None,
        Option("--not", metavar="WHO", help="Take the faces, or a merged --person, out of this person for good."),
    ] = None,
    identity: Annotated[str | None, Option(metavar="OLD", help="Rename this identity, or merge it into NAME.")] = None,
    yes: Annotated[bool, Option("--yes", help="Merge two identities even though their faces do not match.")] = False,
    rules: Annotated[bool, Option("--rules", help="List the rules that renames have made for later ingests.")] = False,
    forget: Annotated[str | None, Option(metavar="OLD", help="Remove the rule for this name.")] = None,
    gallery: GalleryFlag = None,
    json: Json = False,
) -> None:
    """Name faces and people, merge them, or take a face out. No later run undoes this."""
    asked: Any = {"as_": name, "face": face, "identity": identity, "yes": yes, "rules": rules, "forget": forget}
    asked |= {"person": person, "not_": not_}
    show(Gallery(gallery).label(**asked), json)


def erase(
    context: Context,
    person: Annotated[
        str | None, Option(metavar="WHO", help="A person's faces and their matches, by id or name.")
    ] = None,
    identity: Annotated[str | None, Option(metavar="NAME", help="All faces that have this label.")] = None,
    photo: Annotated[str | None, Option(metavar="URI", help="All faces in this photo.")] = None,
    face: Faces = None,
    like: Annotated[
        list[str] | None, Option(metavar="PHOTO...", help="The matches of each photo's main face, and their groups.")
    ] = None,
    yes: Annotated[
        bool,
        Option(
            "--yes",
            help="Carry out --person or --like. Also erase copies that have another identity, "
            "and with --identity the whole person.",
        ),
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be erased.")] = False,
    fpir: Fpir = None,
    gallery: GalleryFlag = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Remove people from answers now, and for good. `cleanup` then purges their bytes."""
    opened, probes = Gallery(gallery, fpir=fpir, model=model, device=device), probes_of(like, context)
    receipt = opened.erase(
        person=person, identity=identity, photo=photo, face=face, like=probes, yes=yes, dry_run=dry_run
    )
    show(receipt, json)
    if receipt.faces_not_found:
        outcome = "." if receipt.preview else "; the others were erased."
        raise NotFoundError(f"The gallery has no face {receipt.faces_not_found[0]}{outcome}")
    if receipt.preview:
        logger.info(
            "Nothing was erased.%s", " Add --yes to erase these faces." * bool(receipt.would_erase and not dry_run)
        )
    else:
        gone = "The erased faces are" if receipt.faces_erased else "What was erased is"
        logger.info("%s out of every answer. To purge the stored bytes now: facedex cleanup --grace 0s", gone)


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
    gallery: GalleryFlag = None,
    json: Json = False,
) -> None:
    """Fold duplicates, review labels, purge erased and replaced faces, and delete unused files."""
    from flows.cleanup import require_retention_done

    summary = Gallery(gallery).cleanup(dry_run=dry_run, unseen_for=unseen_for, grace=grace, yes=yes)
    show(summary, json)
    if not summary.erasures_purged:
        logger.info(
            "Erased faces are still in files that the grace time, a job or a query worker holds. Run this again later."
        )
    if summary.people_left_unnamed:
        logger.warning("Faces that were only grouped with a removed identity stay. See `facedex erase --person ID`.")
    require_retention_done(summary)


def check(gallery: GalleryFlag = None, json: Json = False) -> None:
    """Verify every file against the log."""
    summary = Gallery(gallery).check()
    show(summary, json)
    if not summary.ok:
        raise GalleryError(f"The gallery has {len(summary.problems)} problem(s).")
