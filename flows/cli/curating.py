"""The commands that correct a gallery and keep it true."""

import logging
from typing import Annotated, Any

from typer import Option

from flows.api import Gallery
from flows.cli.options import DeviceFlag, Fpir, GalleryFlag, Json, Model
from flows.cli.output import show
from schemas.errors import GalleryError, NotFoundError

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
    gallery: GalleryFlag = None,
    json: Json = False,
) -> None:
    """Set, rename or merge identities. A later ingest does not undo this."""
    asked: Any = {"as_": name, "face": face, "identity": identity, "yes": yes, "rules": rules, "forget": forget}
    show(Gallery(gallery).label(**asked), json)


def erase(
    identity: Annotated[str | None, Option(metavar="NAME", help="All faces of this identity.")] = None,
    photo: Annotated[str | None, Option(metavar="URI", help="All faces in this photo.")] = None,
    face: Faces = None,
    like: Annotated[str | None, Option(metavar="PHOTO", help="All faces that match this photo's main face.")] = None,
    yes: Annotated[
        bool, Option("--yes", help="Erase the matches of --like, and copies that have another identity.")
    ] = False,
    fpir: Fpir = None,
    gallery: GalleryFlag = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Remove people from answers now, and for good. `cleanup` then purges their bytes."""
    opened = Gallery(gallery, fpir=fpir, model=model, device=device)
    receipt = opened.erase(identity=identity, photo=photo, face=face, like=like, yes=yes)
    show(receipt, json)
    if receipt.faces_not_found:
        raise NotFoundError(f"The gallery has no face {receipt.faces_not_found[0]}; the others were erased.")
    if like and not receipt.faces_erased:
        logger.info("Nothing was erased.%s", " Add --yes to erase these faces." if receipt.likely_appearances else "")
    else:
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
    require_retention_done(summary)


def check(gallery: GalleryFlag = None, json: Json = False) -> None:
    """Verify every file against the log."""
    summary = Gallery(gallery).check()
    show(summary, json)
    if not summary.ok:
        raise GalleryError(f"The gallery has {len(summary.problems)} problem(s).")
