"""The commands that change a gallery."""

from typing import Annotated

from typer import Argument, Option

from flows.api import Gallery
from flows.cli.options import DeviceFlag, GalleryFlag, Json, LabelsFlag, Model, QualityFlag, SourceArgument
from flows.cli.output import show
from schemas.errors import FacedexError


def demo(
    gallery: Annotated[
        str | None, Option(metavar="URI", help="Keep the demo's gallery here. Default: a temporary folder.")
    ] = None,
    json: Json = False,
) -> None:
    """Ingest sample photos, group and name their people, and search for photos that were held out."""
    from flows.demo import run_demo

    summary = run_demo(gallery)
    show(summary, json)
    if summary.correct < summary.held_out:
        raise FacedexError("The demo named the wrong person for some photos.")


def ingest(
    source: SourceArgument,
    gallery: GalleryFlag = None,
    model: Model = None,
    labels: LabelsFlag = None,
    quality: QualityFlag = None,
    min_face: Annotated[
        int | None,
        Option(
            metavar="PX", help="The smallest face to look for. Default: 40, with a quicker first look at large photos."
        ),
    ] = None,
    device: DeviceFlag = None,
    allow_deletions: Annotated[
        bool, Option("--allow-deletions", help="Take out the photos that are gone, however many they are.")
    ] = False,
    json: Json = False,
) -> None:
    """Add the new and changed photos under a folder or an S3 prefix, and take out those that are gone."""
    opened = Gallery(gallery, model=model, labels=labels, quality=quality, min_face=min_face, device=device)
    show(opened.ingest(source, allow_deletions=allow_deletions or None), json)


def import_vectors(
    file: Annotated[
        str,
        Argument(help="A Parquet file, folder or S3 prefix with the columns photo, embedding and perhaps identity."),
    ],
    gallery: GalleryFlag = None,
    model: Annotated[
        str | None,
        Option(metavar="PACK", help="The pack that made the vectors. A new gallery needs it to take photos."),
    ] = None,
    json: Json = False,
) -> None:
    """Add vectors that were made elsewhere."""
    show(Gallery(gallery).import_(file, model=model), json)


def reindex(
    gallery: GalleryFlag = None,
    full: Annotated[bool, Option("--full", help="Train again and rebuild every shard.")] = False,
    shard_size: Annotated[int | None, Option(metavar="N", help="About the most faces in one shard.")] = None,
    plan: Annotated[int | None, Option(metavar="N", help="Only print the sizing for N faces.")] = None,
    json: Json = False,
) -> None:
    """Build and publish a release of the index."""
    opened = Gallery(gallery, shard_size=shard_size)
    show(opened.reindex(full=full) if plan is None else opened.reindex(plan=plan), json)


def group(
    gallery: GalleryFlag = None,
    full: Annotated[bool, Option("--full", help="Group every face afresh. Names, corrections and ids hold.")] = False,
    json: Json = False,
) -> None:
    """Group new faces into people. Ingest, import and cleanup do this themselves."""
    show(Gallery(gallery).group(full=full), json)
