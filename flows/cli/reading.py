"""The commands that only read a gallery."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from flows.cli.options import DeviceFlag, Fpir, Gallery, Json, Model
from flows.cli.output import show
from schemas.errors import InputError, UsageError

if TYPE_CHECKING:
    from index.search.filters import Filter
    from schemas.results import QueryResult
    from schemas.settings import Settings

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
    per_identity: Annotated[bool, Option("--per-identity", help="One hit for each identity.")] = False,
    server: Annotated[
        str | None, Option(metavar="URL", help="Ask this query worker, with the key in FACEDEX_KEY.")
    ] = None,
    gallery: Gallery = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Find the nearest faces in the gallery."""
    if bool(photos) == bool(vectors):
        raise UsageError("Give either photos or --vectors FILE.npy.")
    from index.search.filters import Filter
    from index.sources.labels import identity_name
    from index.sources.source import spellings
    from schemas.results import SearchResults
    from schemas.settings import Settings

    settings = Settings.load(gallery=gallery, model=model, device=device, k=k, fpir=fpir, server=server)
    only = Filter(tuple(map(identity_name, identity or ())), spellings(prefix))
    if server or (settings.server and not gallery):
        from workers.service.remote import search_remotely

        results = search_remotely(settings, photos or [], vectors, only, per_identity)
    else:
        results = _search_here(settings, photos or [], vectors, only, per_identity)
    show(SearchResults(results=results), json)
    if photos and not any("://" in photo or Path(photo).expanduser().exists() for photo in photos):
        raise InputError(f"{photos[0]} does not exist.")


def compare(
    a: Annotated[str, Argument(help="A photo.")],
    b: Annotated[str, Argument(help="Another photo.")],
    fmr: Annotated[
        float | None, Option(help="The share of pairs of different people that may match. Default: 0.001.")
    ] = None,
    gallery: Gallery = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Say whether the main faces of two photos are the same person. Needs no gallery."""
    from index.matching.calibration import matcher_for
    from index.objects.opening import open_gallery
    from index.tables.view import View
    from schemas.settings import Settings
    from workers.models.gallery_pack import snapshot_or_blank
    from workers.service.probes import Probes, compare_photos

    settings = Settings.load(gallery=gallery, model=model, device=device, fmr=fmr)
    snapshot = snapshot_or_blank(settings)
    probes = Probes(snapshot.recipe, settings)
    matcher = matcher_for(View(open_gallery(settings), snapshot), probes.poor_regions)
    show(compare_photos((a, b), probes.of_files((a, b)), matcher, settings.fmr), json)


def status(gallery: Gallery = None, fpir: Fpir = None, json: Json = False) -> None:
    """Show counts, the model, the index and the match threshold."""
    from index.gallery.status import gallery_status
    from index.sources.vanished import vanished_folders
    from index.tables.view import View
    from schemas.settings import Settings

    settings = Settings.load(gallery=gallery, fpir=fpir)
    from index.objects.opening import open_gallery

    view = View.latest(open_gallery(settings))
    found = gallery_status(view, settings.fpir)
    found.vanished_sources = vanished_folders(view)
    show(found, json)
    if found.vanished_sources:
        logger.warning(
            "Photos of the vanished sources still match. If they have moved, ingest the new place; "
            "if they are gone for good, run `facedex ingest SOURCE --allow-deletions`."
        )


def export(
    file: Annotated[Path, Argument(help="The Parquet file to write.")],
    photos: Annotated[bool, Option("--photos", help="Write the photo table instead of the face table.")] = False,
    gallery: Gallery = None,
    json: Json = False,
) -> None:
    """Write the live faces, or photos, to one Parquet file."""
    from index.gallery.exporting import export_table
    from index.objects.opening import open_objects
    from index.tables.view import View
    from schemas.settings import Settings

    with View.held(open_objects(Settings.load(gallery=gallery).gallery)) as view:
        show(export_table(view, "photos" if photos else "faces", file), json)


def _search_here(
    settings: "Settings", photos: list[str], vectors: Path | None, only: "Filter", per_identity: bool
) -> list["QueryResult"]:
    from index.gallery.audit import audit_command, matched
    from index.gallery.vectors import read_npy
    from index.objects.opening import open_gallery
    from index.tables.view import View
    from schemas.results import QueryResult
    from workers.service.opening import open_searcher

    view = View.latest(open_gallery(settings))
    with open_searcher(view, settings) as searcher:
        run = partial(searcher.search, k=settings.k, fpir=settings.fpir, only=only, per_identity=per_identity)
        if vectors:
            faces = run(read_npy(vectors, view.snapshot.recipe.dimension))
            results = [QueryResult(query=f"{vectors.name}[{row}]", faces=[face]) for row, face in enumerate(faces)]
        else:
            from workers.service.probes import Probes, search_photos

            results = search_photos(photos, Probes(view.snapshot.recipe, settings).of_files(photos), run)
    audit_command(view.objects, "search", matched(face for result in results for face in result.faces))
    return results
