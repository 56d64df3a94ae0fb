"""The commands that only read a gallery."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from flows.api import Gallery
from flows.cli.options import DeviceFlag, Fpir, GalleryFlag, Json, Model, probes_of
from flows.cli.output import show
from schemas.errors import InputError

_PEOPLE_SHOWN = 50
_NOT_ALL_GROUPED = "Some faces have not been grouped yet, and may be missing here. `facedex group` groups them."

logger = logging.getLogger(__name__)


def search(
    photos: Annotated[list[str] | None, Argument(metavar="PHOTO...", help="Every face in each is searched.")] = None,
    vectors: Annotated[Path | None, Option(metavar="FILE.npy", help="Search each row instead of photos.")] = None,
    k: Annotated[int | None, Option("--k", "-k", help="Hits for each face. Default: 10.")] = None,
    fpir: Fpir = None,
    identity: Annotated[
        list[str] | None, Option(metavar="NAME", help="Search only this identity. May be repeated.")
    ] = None,
    prefix: Annotated[str, Option(metavar="PATH", help="Search only photos whose path or URI starts with this.")] = "",
    per_identity: Annotated[bool, Option("--per-identity", help="One hit for each person.")] = False,
    server: Annotated[
        str | None, Option(metavar="URL", help="Ask this query worker, with the key in FACEDEX_KEY.")
    ] = None,
    gallery: GalleryFlag = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Find the nearest faces in the gallery."""
    opened, photos = Gallery(gallery, k=k, fpir=fpir, server=server, model=model, device=device), photos or []
    show(opened.search(*photos, vectors=vectors, identity=identity, prefix=prefix, per_identity=per_identity), json)
    if photos and not any("://" in photo or Path(photo).expanduser().exists() for photo in photos):
        raise InputError(f"{photos[0]} does not exist.")


def people(
    limit: Annotated[int | None, Option(metavar="N", help="List at most N. Default: 50, or all with --json.")] = None,
    unnamed: Annotated[bool, Option("--unnamed", help="Only those who have no name.")] = False,
    gallery: GalleryFlag = None,
    json: Json = False,
) -> None:
    """List people, most photographed first."""
    found = Gallery(gallery).people(limit=_PEOPLE_SHOWN if limit is None and not json else limit, unnamed=unnamed)
    show(found, json)
    if not found.all_grouped:
        logger.warning(_NOT_ALL_GROUPED)


def photos(
    context: Context,
    person: Annotated[list[str] | None, Option(metavar="WHO", help="A person's id or name. May be repeated.")] = None,
    like: Annotated[list[str] | None, Option(metavar="PHOTO...", help="The person of each photo's main face.")] = None,
    after: Annotated[
        str | None, Option(metavar="DATE", help="Taken from the start of 2019, 2019-06 or 2019-06-30.")
    ] = None,
    before: Annotated[str | None, Option(metavar="DATE", help="Taken before the start of this.")] = None,
    prefix: Annotated[str, Option(metavar="PATH", help="Only photos whose path or URI starts with this.")] = "",
    fpir: Fpir = None,
    gallery: GalleryFlag = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """List every photo that shows all of these people, one path a line, oldest first."""
    opened = Gallery(gallery, fpir=fpir, model=model, device=device)
    found = opened.photos(person=person, like=probes_of(like, context), after=after, before=before, prefix=prefix)
    show(found, json)
    if found.undated:
        logger.warning("%s more photo(s) have no date, and are left out.", f"{found.undated:,}")
    if not found.all_grouped and (person or like):
        logger.warning(_NOT_ALL_GROUPED)


def compare(
    a: Annotated[str, Argument(help="A photo.")],
    b: Annotated[str, Argument(help="Another photo.")],
    fmr: Annotated[
        float | None, Option(help="The share of pairs of different people that may match. Default: 0.001.")
    ] = None,
    gallery: GalleryFlag = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Say whether the main faces of two photos are the same person. Needs no gallery."""
    show(Gallery(gallery).compare(a, b, fmr=fmr, model=model, device=device), json)


def status(gallery: GalleryFlag = None, fpir: Fpir = None, json: Json = False) -> None:
    """Show counts, the model, the index and the match threshold."""
    found = Gallery(gallery).status(fpir=fpir)
    show(found, json)
    if found.vanished_sources:
        logger.warning(
            "Photos of the vanished sources still match. If they have moved, ingest the new place; "
            "if they are gone for good, run `facedex ingest SOURCE --allow-deletions`."
        )


def export(
    file: Annotated[str, Argument(help="A Parquet file, or for a large gallery a new folder or S3 prefix.")],
    photos: Annotated[bool, Option("--photos", help="Write the photo table instead of the face table.")] = False,
    person: Annotated[str | None, Option(metavar="WHO", help="Only this person's, by id or name.")] = None,
    gallery: GalleryFlag = None,
    json: Json = False,
) -> None:
    """Write the live faces, or photos, as Parquet."""
    summary = Gallery(gallery).export(file, photos=photos, person=person)
    show(summary, json)
    if summary.all_grouped is False:
        logger.warning(_NOT_ALL_GROUPED)
