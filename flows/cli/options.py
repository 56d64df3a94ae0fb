"""Flags that several commands share. Each defaults to None, so that the environment can fill it in."""

from typing import Annotated

from typer import Argument, Context, Option

from schemas.errors import UsageError
from schemas.options import Device, Quality

GalleryFlag = Annotated[
    str | None,
    Option("--gallery", metavar="URI", help="A folder or s3://bucket/prefix. Default: FACEDEX_GALLERY, or ./gallery."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="PACK",
        help="sface, auraface, facenet, dlib, a pack folder or an ArcFace .onnx file. "
        "Default: the gallery's, or sface.",
    ),
]
DeviceFlag = Annotated[Device | None, Option("--device", help="Where the networks run. Default: auto.")]
Fpir = Annotated[
    float | None, Option("--fpir", help="The share of strangers' searches that may get a match. Default: 0.01.")
]
SourceArgument = Annotated[str, Argument(help="A folder or s3://bucket/prefix.")]
LabelsFlag = Annotated[
    str | None,
    Option(
        "--labels",
        metavar="folders|embedded|FILE.csv",
        help="Name each photo's main face by its top folder or by a CSV of photo and identity, "
        "or name any face by the photo's XMP face regions.",
    ),
]
QualityFlag = Annotated[
    Quality | None, Option("--quality", help="Which faces to reject. Default: the gallery's level, or standard.")
]

TAKES_MORE_PROBES = {"allow_extra_args": True}


def probes_of(like: list[str] | None, context: Context) -> list[str]:
    """--like may be repeated, or followed by several photos, as a shell's wildcard gives them."""
    if context.args and not like:
        raise UsageError(f"{context.args[0]!r} follows no flag. Put quotes around a name that has spaces.")
    return [*(like or ()), *context.args]
