"""Cropping faces as a network was trained to see them, and turning crops into unit vectors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from schemas.arrays import Floats, Pixels
from schemas.errors import ModelError
from workers.vision.conversion import dlib_onnx, facenet_onnx, graph_facts
from workers.vision.engine import Engine, Feed
from workers.vision.geometry import ARCFACE_TEMPLATE, Detections, alignments, box_transforms
from workers.vision.packs import Layout, Pack
from workers.vision.photo import Photo
from workers.vision.weights import Download, cached, weights_digest

_LEAST_AGREEMENT = 0.999  # the cosine between a vector in 16 bits and in 32 bits
_GREY = (127.5, 127.5, 127.5)
FEEDS: dict[Layout, Feed] = {
    "arcface": Feed(112, mean=_GREY, spread=127.5),
    "facenet": Feed(160, mean=_GREY, spread=128),
    "dlib": Feed(150, mean=(122.782, 117.001, 104.298), spread=256),
}
_TEMPLATES: dict[Layout, Floats | None] = {
    "arcface": ARCFACE_TEMPLATE * np.float32(112),
    "facenet": None,  # trained on plain boxes
    "dlib": np.array([(47.2, 44.4), (101.8, 44.4), (74.5, 77.1), (50.7, 104.5), (98.3, 104.5)], np.float32),
}


class Embedder:
    def __init__(self, pack: Pack, engine: Engine, cache: Path) -> None:
        feed, onnx = FEEDS[pack.layout], pack.embedder.fetch(cache)
        if pack.layout == "arcface":
            facts = graph_facts(onnx, cache)
            if facts.normalises:
                feed = Feed(feed.side)
            feed = replace(feed, batch=1 if facts.batch else None)
        elif onnx.suffix != ".onnx":
            is_published = isinstance(pack.embedder, Download)
            onnx = dlib_onnx(onnx, cache) if pack.layout == "dlib" else facenet_onnx(onnx, cache, is_published)
        self.onnx, self.feed, self.layout = onnx, feed, pack.layout

        def form_for(half: bool) -> tuple[Path, Feed]:
            its = replace(feed, half=half)
            return engine.fastest(onnx, its, cache, may_round=True) if pack.layout == "arcface" else onnx, its

        self.half = bool(engine.half) and _bears_half(engine, onnx, *form_for(True), cache)
        self._network = engine.load(*form_for(self.half))
        self.side = feed.side or 0
        outputs = self._network([np.zeros((self.side, self.side, 3), np.uint8)])
        if outputs[0].size != outputs[0].shape[1]:
            raise ModelError(f"{onnx} does not give one vector for each face, so it is not an embedder.")
        self.dimension = outputs[0].size

    def crops(self, photos: Sequence[Photo], faces: Detections) -> list[Pixels]:
        return crops_for(self.layout, photos, faces)

    def transforms(self, faces: Detections) -> Floats:
        return _transforms(self.layout, faces)

    def embed(self, crops: Sequence[Pixels]) -> Floats:
        if not len(crops):
            return np.empty((0, self.dimension), np.float32)
        vectors = self._network(crops)[0].reshape(len(crops), -1)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            raise ModelError("The pack's embedder gives vectors that are zero or not numbers. Check its weights.")
        units: Floats = vectors / lengths
        return units


def _bears_half(engine: Engine, onnx: Path, form: Path, feed: Feed, cache: Path) -> bool:
    """Whether this form of the network gives the same vectors in 16 bits.

    It is measured once, on noise, which rounding disturbs more than faces.
    """

    def measure(target: Path) -> None:
        noise = np.random.default_rng(0).integers(256, size=(3, feed.side or 0, feed.side or 0, 3), dtype=np.uint8)
        networks = engine.load(onnx, replace(feed, half=False)), engine.load(form, feed)
        exact, rounded = (network([*noise])[0].ravel() for network in networks)
        with np.errstate(all="ignore"):  # a broken network gives NaN, which fails the comparison
            target.write_text(str(exact @ rounded / np.linalg.norm(exact) / np.linalg.norm(rounded)))

    agreement = cached(cache / "onnx" / f"{weights_digest(onnx)[:16]}{form.suffix}.{engine.half}", measure)
    return float(agreement.read_text()) >= _LEAST_AGREEMENT


def crops_for(layout: Layout, photos: Sequence[Photo], faces: Detections) -> list[Pixels]:
    """`photos` has the photo of each face."""
    side = FEEDS[layout].side or 0
    return [photo.warp(matrix, side) for photo, matrix in zip(photos, _transforms(layout, faces), strict=True)]


def _transforms(layout: Layout, faces: Detections) -> Floats:
    """(n, 2, 3): from a crop to the photo."""
    side, template = FEEDS[layout].side or 0, _TEMPLATES[layout]
    return box_transforms(faces.boxes, side) if template is None else alignments(faces.landmarks, template)
