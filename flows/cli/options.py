"""Flags that several commands share. Each defaults to None, so that the environment can fill it in."""

from typing import Annotated

from typer import Option

from schemas.options import Device

Gallery = Annotated[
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
