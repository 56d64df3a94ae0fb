"""Packs: which detector and embedder a name or a path stands for."""

import hashlib
import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast, get_args

from schemas.errors import ModelError
from workers.vision.weights import Download, LocalFile, Weights, from_hub, in_package

DEFAULT_PACK = "sface"

Layout = Literal["arcface", "facenet", "dlib"]

_YUNET_FILE = "face_detection_yunet_2023mar.onnx"
_PREPROCESSING = 1  # raise this whenever crops change so much that old and new vectors no longer compare


@dataclass(frozen=True)
class Pack:
    name: str
    location: str  # what `find_pack` takes
    layout: Layout
    embedder: Weights
    yunet: Weights | None  # None for MTCNN, whose weights come with facenet-pytorch
    strangers: tuple[float, float] | None = None  # the mean and deviation of atanh(score) between different people

    def fingerprint(self) -> str:
        detector = self.yunet.identity() if self.yunet else "mtcnn"
        parts = f"{_PREPROCESSING} {detector} {self.layout} {self.embedder.identity()}"
        return hashlib.sha256(parts.encode()).hexdigest()[:32]


def find_pack(location: str) -> Pack:
    """Resolve a built-in name, a folder with `pack.toml`, or an `.onnx` file. Downloads nothing."""
    if location in _BUILT_IN:
        return Pack(location, location, *_BUILT_IN[location]())
    path = Path(location).expanduser().resolve()
    if path.name == "pack.toml":
        path = path.parent
    if (path / "pack.toml").is_file():
        return _from_folder(path)
    if path.suffix.lower() == ".onnx" and path.is_file():
        yunet = path.with_name(_YUNET_FILE)
        if yunet.is_file():
            return Pack(f"yunet+{path.stem}", str(path), "arcface", LocalFile(path), LocalFile(yunet))
        return Pack(f"mtcnn+{path.stem}", str(path), "arcface", LocalFile(path), None)
    raise ModelError(
        f"There is no pack {location}. --model takes {', '.join(_BUILT_IN)}, "
        "a folder with pack.toml, or an ArcFace .onnx file."
    )


def _from_folder(folder: Path) -> Pack:
    path = folder / "pack.toml"
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None

    def entry(section: str, key: str, *choices: str) -> str:
        table = fields.get(section)
        value = table.get(key) if isinstance(table, dict) else None
        if not isinstance(value, str) or (choices and value not in choices):
            wanted = " or ".join(f'"{choice}"' for choice in choices or ["NAME.onnx"])
            raise ModelError(f"{path} needs {key} = {wanted} under [{section}].")
        return value

    layout = cast(Layout, entry("embedder", "kind", *get_args(Layout)))
    with_yunet = entry("detector", "kind", "yunet", "mtcnn") == "yunet"
    return Pack(
        name=str(fields.get("name", folder.name)),
        location=str(folder),
        layout=layout,
        embedder=LocalFile(folder / entry("embedder", "file")),
        yunet=LocalFile(folder / entry("detector", "file")) if with_yunet else None,
        strangers=_strangers(fields["strangers"], path) if "strangers" in fields else None,
    )


def _strangers(table: object, path: Path) -> tuple[float, float]:
    match table:
        case {"mean": int() | float() as mean, "deviation": int() | float() as deviation}:
            if math.isfinite(mean + deviation):
                return mean, deviation
    raise ModelError(f"{path} needs the numbers mean and deviation under [strangers].")


def _yunet() -> Download:
    digest = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
    return from_hub("opencv/face_detection_yunet", _YUNET_FILE, digest)


def _sface() -> Download:
    digest = "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79"
    return from_hub("opencv/face_recognition_sface", "face_recognition_sface_2021dec.onnx", digest)


def _auraface() -> Download:
    digest = "a7933ea5330113b01c9b60351d8f4c33003f145d8470ac5f0e52ee2effe25c60"
    return from_hub("fal/AuraFace-v1", "glintr100.onnx", digest)


def _facenet() -> Download:
    release = "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9"
    name, digest = "20180402-114759-vggface2.pt", "281cebca8662831adb987a874bdcb36e73f5b1c6dc5ee5878f305e985625d99b"
    return Download(f"{release}/{name}", digest, known_as=name)  # stored galleries' fingerprints come from the name


def _dlib() -> LocalFile:
    return LocalFile(in_package("face_recognition_models", "models/dlib_face_recognition_resnet_model_v1.dat"))


_BUILT_IN: dict[str, Callable[[], tuple[Layout, Weights, Weights | None]]] = {
    "sface": lambda: ("arcface", _sface(), _yunet()),
    "auraface": lambda: ("arcface", _auraface(), _yunet()),
    "facenet": lambda: ("facenet", _facenet(), None),
    "dlib": lambda: ("dlib", _dlib(), None),
}
