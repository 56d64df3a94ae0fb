"""An evaluation as one HTML file that needs nothing else."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel

from schemas.arrays import Ints
from schemas.errors import InputError, PhotoError
from workers.vision.geometry import box_transforms, squared
from workers.vision.photo import Photo

_THUMBNAIL = 96
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
td { padding: .1rem 1.5rem .1rem 0 }  svg { font-size: 12px }
figure { display: inline-block; width: 200px; margin: 0 1rem 1rem 0; vertical-align: top; overflow-wrap: anywhere }
figcaption { font-size: 12px }
"""


class Curve(NamedTuple):
    """Drawn with a logarithmic x axis."""

    title: str
    x_name: str
    y_name: str
    points: list[tuple[float, float]]


class Mistake(NamedTuple):
    photos: list[tuple[Path, Ints]]  # each with its face's box, or zeros if it was missed
    score: float

    @classmethod
    def between(cls, paths: np.ndarray, boxes: Ints, a: int, b: int, score: float) -> Self:
        return cls([(paths[a], boxes[a]), (paths[b], boxes[b])], score)


class Findings(NamedTuple):
    curves: list[Curve]
    mistakes: dict[str, list[Mistake]]


def write_report(path: Path, title: str, scores: BaseModel, findings: Findings) -> None:
    parts = [f"<!doctype html><meta charset=utf-8><title>{escape(title)}</title><style>{_STYLE}</style>"]
    parts += [f"<h1>{escape(title)}</h1><table>", *_table_rows(scores.model_dump(), ""), "</table>"]
    parts += [_plot(curve) for curve in findings.curves if len(curve.points) > 1]
    for heading, mistakes in findings.mistakes.items():
        parts += [f"<h2>{escape(heading)}</h2>", *(list(map(_figure, mistakes)) or ["<p>None.</p>"])]
    try:
        path.write_text("\n".join(parts), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _table_rows(figures: dict[str, object], prefix: str) -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, dict):
            yield from _table_rows(value, f"{prefix}{name} ")
        else:
            yield f"<tr><td>{escape((prefix + name).replace('_', ' '))}<td>{escape(str(value))}"


def _plot(curve: Curve) -> str:
    xs, ys = np.log10([x for x, _ in curve.points]), np.array([y for _, y in curve.points])
    left, right = math.floor(xs.min()), math.ceil(xs.max())
    bottom = min(0.95, math.floor(ys.min() * 20) / 20)

    def at(x: float, y: float) -> tuple[float, float]:
        return round(60 + 390 * (x - left) / (right - left), 1), round(290 - 250 * (y - bottom) / (1 - bottom), 1)

    marks = []
    for power in range(left, right + 1):
        x, _ = at(power, 1)
        marks.append(f'<path d="M{x} 40V290" stroke="#ddd"/><text x="{x}" y="306">{10.0**power:g}</text>')
    for share in np.linspace(bottom, 1, 6):
        _, y = at(left, share)
        marks.append(f'<path d="M60 {y}H450" stroke="#ddd"/><text x="42" y="{y + 4}">{share:.2f}</text>')
    line = " ".join("{},{}".format(*at(x, y)) for x, y in zip(xs, ys, strict=True))
    return (
        f'<svg width="480" height="335" text-anchor="middle" role="img"><title>{curve.title}</title>{"".join(marks)}'
        f'<polyline points="{line}" fill="none" stroke="#1a5fb4" stroke-width="2"/>'
        f'<text x="255" y="26" font-weight="bold">{curve.title}</text><text x="255" y="326">{curve.x_name}</text>'
        f'<text transform="translate(14 165) rotate(-90)">{curve.y_name}</text></svg>'
    )


def _figure(mistake: Mistake) -> str:
    images = "".join(f'<img alt="" src="data:image/jpeg;base64,{_thumbnail(*photo)}">' for photo in mistake.photos)
    names = "<br>".join(escape(f"{path.parent.name}/{path.name}") for path, _ in mistake.photos)
    score = f"{mistake.score:.3f}" if math.isfinite(mistake.score) else "no face found"
    return f"<figure>{images}<figcaption><b>{score}</b><br>{names}</figcaption></figure>"


def _thumbnail(path: Path, box: Ints) -> str:
    pixels = np.zeros((_THUMBNAIL, _THUMBNAIL, 3), np.uint8)
    with suppress(PhotoError, OSError):
        photo = Photo(path.read_bytes())
        shown = np.array([box if box.any() else (0, 0, photo.long_side, photo.long_side)], np.float32)
        pixels = photo.warp(box_transforms(squared(shown, 1.3), _THUMBNAIL)[0], _THUMBNAIL)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=85)
    return base64.b64encode(file.getvalue()).decode()
