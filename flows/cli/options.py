"""Flags that several commands share. Each defaults to None, so that the environment can fill it in."""

from typing import Annotated

from typer import Argument, Option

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
        metavar="folders|FILE.csv",
        help="Name each photo's main face by its top folder, or by a CSV of photo and identity.",
    ),
]
QualityFlag = Annotated[
    Quality | None, Option("--quality", help="Which faces to reject. Default: the gallery's level, or standard.")
]
