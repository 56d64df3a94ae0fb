"""From a photo's bytes to its faces: decode, detect, align, filter, embed."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from schemas.arrays import Floats, Ints, Mask
from schemas.errors import PhotoError
from schemas.options import Device, Failure, Quality, Rejection
from schemas.readability import PoorRegions
from workers.vision.conversion import mtcnn_onnx
from workers.vision.devices import open_engine
from workers.vision.embedder import Embedder
from workers.vision.engine import Engine
from workers.vision.geometry import Detections, by_prominence, unnested
from workers.vision.mtcnn import Mtcnn
from workers.vision.packs import Pack
from workers.vision.photo import Photo, Picture
from workers.vision.poor_regions import poor_regions
from workers.vision.quality import Measures, measure, rejections, scores
from workers.vision.turning import Turned, convincing_score, turn_of_face, turn_of_photo
from workers.vision.yunet import YuNet

MIN_FACE = 40  # px
MAX_FACES = 1000  # embedded from one photo; the least prominent of the rest are rejected
_MIN_FACE_SHARE = 0.02  # of the long side, for the first look at a large photo
_TURN_SHARE = 0.08  # of the long side, for the looks that tell which way is up: one large face is enough for that
_LAST_LOOK = 2 / 3  # of the smallest wanted face: in a crowd, a detector at its very limit would miss a few
_CROWD = 4  # faces; the upright look at a turned photo seldom finds so many
_NEAR = 1.25  # sizes within this factor count as alike
_LIGHT_FACES, _LIGHT_LOOK = 12, 110  # a light photo has so few faces, none narrower than its long side over this

FACE_COLUMNS = ("main", "page", "box", "landmarks", "detection_score", "quality", "rejected", "embedding")


class HeavyPhotoError(PhotoError):
    """The photo takes far more work than a usual one, and only light work was asked for."""

    def __init__(self) -> None:
        super().__init__(Failure.TOO_LARGE, "it takes long to process")


@dataclass(frozen=True)
class Faces:
    """The faces of one photo, the main face first."""

    pages: Ints  # from 0, in a document or an animation
    boxes: Ints  # (n, 4), within the page
    landmarks: Floats  # (n, 5, 2)
    detection_scores: Floats
    measures: Measures
    quality: Floats
    likeness: Floats  # to the faces that the pack cannot read; infinite for a face that the pixels' measures reject
    rejected: list[Rejection | None]
    levels: list[Quality]  # those that would reject exactly the same faces for the same reasons
    embedded: Mask  # which faces have a row in `vectors`
    vectors: Floats

    def __len__(self) -> int:
        return len(self.boxes)

    def rows(self) -> list[dict[str, Any]]:
        """Each face's FACE_COLUMNS, as the face table has them."""
        vectors = iter(self.vectors)
        columns = (
            [face == 0 for face in range(len(self))],
            [page + 1 if page else None for page in self.pages.tolist()],
            self.boxes.tolist(),
            self.landmarks.reshape(-1, 10).tolist(),
            self.detection_scores.tolist(),
            self.quality.tolist(),
            self.rejected,
            [next(vectors) if embedded else None for embedded in self.embedded],
        )
        return [dict(zip(FACE_COLUMNS, values, strict=True)) for values in zip(*columns, strict=True)]

    @classmethod
    def joined(cls, parts: Sequence["Faces"]) -> "Faces":
        """Those of several pages."""
        if len(parts) == 1:
            return parts[0]
        arrays = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
        return cls(
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays},
            measures=Measures(*map(np.concatenate, zip(*(part.measures for part in parts), strict=True))),
            rejected=[reason for part in parts for reason in part.rejected],
            levels=[level for level in Quality if all(level in part.levels for part in parts)],
        )


class _Asked(NamedTuple):
    level: Quality
    min_face: int | None
    embed_rejected: bool
    light: bool


class Pipeline:
    """Holds a pack's loaded networks. One thread may use it at a time."""

    def __init__(self, pack: Pack, cache: Path, device: Device | Engine = Device.AUTO, threads: int = 1) -> None:
        if threads == 1:  # as in an actor, whose neighbours have the other cores
            cv2.setNumThreads(1)
        self._engine = engine = open_engine(device, threads) if isinstance(device, Device) else device
        self.detector = (
            YuNet(engine, pack.yunet.fetch(cache), cache) if pack.yunet else Mtcnn(engine, mtcnn_onnx(cache))
        )
        self.embedder = Embedder(pack, engine, cache)
        self._pack, self._cache = pack, cache

    @cached_property
    def poor_regions(self) -> PoorRegions:
        return poor_regions(self.detector, self.embedder, self._pack.fingerprint(), self._cache)

    def process(
        self,
        photos: Iterable[bytes],
        level: Quality,
        min_face: int | None = None,
        embed_rejected: bool = False,
        light: bool = False,
    ) -> Iterator[Faces | PhotoError]:
        """Yield one result for each photo, in order. Each stage works on a group of photos at a time.

        With `light`, a crowd or a file of several pages gives a HeavyPhotoError as soon as it is seen to be one.
        """

        def results(group: list[Photo | PhotoError]) -> list[Faces | PhotoError]:
            try:
                faces = iter(self._in_files([each for each in group if isinstance(each, Photo)], asked))
                return [next(faces) if isinstance(each, Photo) else each for each in group]
            except PhotoError as error:  # damage shows only in decoding, and must cost no other photo
                return [error.with_traceback(None)] if len(group) == 1 else [results([each])[0] for each in group]

        asked = _Asked(level, min_face, embed_rejected, light)
        groups, lanes = _groups(photos, self._engine), self._engine.lanes
        if lanes == 1:
            yield from itertools.chain.from_iterable(map(results, groups))
            return
        with ThreadPoolExecutor(lanes) as threads:
            running = deque(threads.submit(results, group) for group in itertools.islice(groups, lanes))
            while running:
                running.extend(threads.submit(results, group) for group in itertools.islice(groups, 1))
                yield from running.popleft().result()

    def detect(self, photos: Sequence[Photo], min_face: int | None = None, light: bool = False) -> list[Detections]:
        """Each photo's upright faces, the main one first."""
        found = self._detect(photos, [_first_size(photo, min_face) for photo in photos], min_face or MIN_FACE, light)
        return [faces[by_prominence(faces, photo.size)] for photo, faces in zip(photos, found, strict=True)]

    def _detect(
        self, pictures: Sequence[Picture], sizes: Sequence[float], finest: float, light: bool
    ) -> list[Detections]:
        """Look for faces of these sizes, and then for smaller ones, down to `finest`, where there may be some."""
        wanted = list(sizes)

        def look(numbers: Sequence[int]) -> list[Detections]:
            if light and any(pictures[number].long_side > _LIGHT_LOOK * wanted[number] for number in numbers):
                raise HeavyPhotoError
            seen = self.detector.detect([pictures[n] for n in numbers], [wanted[n] for n in numbers]) if numbers else []
            if light and any(len(faces) > _LIGHT_FACES for faces in seen):
                raise HeavyPhotoError
            return seen

        found = look(range(len(pictures)))

        def look_again(numbers: list[int], factor: float, least: float) -> list[tuple[int, Detections]]:
            """All pictures that need another look get it in one batch."""
            numbers = [number for number in numbers if wanted[number] > _NEAR * finest]
            for number in numbers:
                wanted[number] = max(least, wanted[number] / factor)
            return list(zip(numbers, look(numbers), strict=True))

        def suggests_smaller(number: int) -> bool:
            """A face that is barely large enough for the last look suggests that there are smaller ones."""
            sizes = found[number].sizes
            return bool(((sizes < _NEAR * wanted[number]) & (sizes >= finest)).any())

        faceless = [number for number, faces in enumerate(found) if not len(faces)]
        for number, faces in look_again(faceless, 1.5, finest):  # "no face" deserves a second opinion
            found[number] = faces
        unsettled = list(range(len(pictures)))
        while looks := look_again(list(filter(suggests_smaller, unsettled)), 2, _LAST_LOOK * finest):
            for number, faces in looks:
                found[number] = unnested(Detections.joined([faces, found[number]]))
            unsettled = [number for number, _ in looks]
        # Far below the wanted size, which faces are found is a matter of luck.
        return [faces[faces.sizes >= finest / 2] for faces in found]

    def _in_files(self, photos: list[Photo], asked: _Asked) -> Iterator[Faces]:
        """The faces on all pages of a document, or in the first frame of an animation that has any."""

        def on_later(page: Photo) -> Faces:
            if asked.light:
                raise HeavyPhotoError
            return self._on_pages([page], asked)[0]

        for photo, faces in zip(photos, self._on_pages(photos, asked), strict=True):
            frames = () if len(faces) else map(on_later, photo.later_frames())
            pages = map(on_later, photo.later_pages())
            yield Faces.joined([next(filter(len, frames), faces), *pages])

    def _on_pages(self, photos: list[Photo], asked: _Asked) -> list[Faces]:
        found = self.detect(photos, asked.min_face, asked.light)
        judged = self._judged(photos, found, asked)
        return [
            self._upright_or_turned(photo, upright, faces, asked)
            for photo, upright, faces in zip(photos, found, judged, strict=True)
        ]

    def _upright_or_turned(self, photo: Photo, upright: Detections, faces: Faces, asked: _Asked) -> Faces:
        """Look again where the photo may be turned, and keep the look whose faces the embedder reads better."""
        angle = self._likely_turn(photo, upright, faces, asked.min_face)
        if angle is None:
            return faces
        look = Turned.whole(photo, angle)
        (turned,) = self._detect([look], [_first_size(photo, asked.min_face)], asked.min_face or MIN_FACE, asked.light)
        turned = look.in_photo(turned[turned.scores > convincing_score(self.detector)])
        if not len(turned):
            return faces
        both = unnested(Detections.joined([turned, upright]))
        (again,) = self._judged([photo], [both[by_prominence(both, photo.size)]], asked)
        before, after = (np.maximum(0, self.poor_regions.limit - each.likeness).sum() for each in (faces, again))
        return again if after > before else faces

    def _likely_turn(self, photo: Photo, upright: Detections, faces: Faces, min_face: int | None) -> int | None:
        # The photo is upright if a face has a sure score, or is readable enough. A higher score needs less readability.
        convincing, sure = convincing_score(self.detector), self.detector.sure_score
        allowed = np.interp(upright.scores, [convincing, sure], [self.poor_regions.usual, self.poor_regions.limit])
        if ((upright.scores >= sure) | (faces.likeness <= allowed)).any():
            return None
        large = len(upright) and upright.sizes[0] >= (min_face or MIN_FACE) / _NEAR
        if large and (angle := turn_of_face(self.detector, photo, upright[:1])):
            return angle
        if (upright.scores > convincing).any() or len(upright) >= _CROWD:
            return None
        return turn_of_photo(self.detector, photo, max(min_face or MIN_FACE, _TURN_SHARE * photo.long_side))

    def _judged(self, photos: list[Photo], by_photo: list[Detections], asked: _Asked) -> list[Faces]:
        """Measure, embed and filter the detected faces."""
        bounds = np.cumsum([0, *map(len, by_photo)])
        parts = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        found = Detections.joined(by_photo)
        owners = [photo for photo, faces in zip(photos, by_photo, strict=True) for _ in range(len(faces))]
        measures = measure(owners, found)
        quality = scores(measures)
        verdicts = {each: _capped(rejections(measures, each, asked.min_face or MIN_FACE), parts) for each in Quality}

        # Faces that `standard` passes are embedded at every level, so that all levels agree on which way is up.
        plausible = _passed(verdicts[Quality.STANDARD])
        wanted = Quality.OFF if asked.embed_rejected else asked.level
        tried = plausible | _passed(verdicts[wanted])
        vectors = self.embedder.embed(self.embedder.crops(list(itertools.compress(owners, tried)), found[tried]))
        likeness = np.full(len(found), np.inf, np.float32)
        likeness[tried] = self.poor_regions.likeness(vectors)
        for face in np.flatnonzero(tried & (likeness > self.poor_regions.limit)):
            for level in (Quality.STANDARD, Quality.STRICT):
                verdicts[level][face] = verdicts[level][face] or Rejection.UNREADABLE
        likeness[~plausible] = np.inf

        embedded = _passed(verdicts[wanted])
        vectors, rows = vectors[embedded[tried]], np.cumsum([0, *embedded])
        limits = np.reshape([(*photo.size, *photo.size) for photo in owners], (-1, 4))
        boxes = np.clip(found.boxes.round(), 0, limits).astype(np.int64)
        rejected = verdicts[asked.level]
        return [
            Faces(
                pages=np.full(part.stop - part.start, photo.page),
                boxes=boxes[part],
                landmarks=found.landmarks[part],
                detection_scores=found.scores[part],
                measures=Measures(*(values[part] for values in measures)),
                quality=quality[part],
                likeness=likeness[part],
                rejected=rejected[part],
                levels=[each for each in Quality if verdicts[each][part] == rejected[part]],
                embedded=embedded[part],
                vectors=vectors[rows[part.start] : rows[part.stop]],
            )
            for photo, part in zip(photos, parts, strict=True)
        ]


def _first_size(photo: Photo, min_face: int | None) -> float:
    """The smallest face that the first look is for. Without `min_face`, a large photo gets a coarse look first."""
    return min_face or max(MIN_FACE, _MIN_FACE_SHARE * photo.long_side)


def _passed(verdicts: list[Rejection | None]) -> Mask:
    return np.array([reason is None for reason in verdicts], bool)


def _groups(photos: Iterable[bytes], engine: Engine) -> Iterator[list[Photo | PhotoError]]:
    group: list[Photo | PhotoError] = []
    pixels = 0
    for data in photos:
        try:
            group.append(photo := Photo(data))
            pixels += photo.pixels
        except PhotoError as error:
            group.append(error.with_traceback(None))  # a traceback would keep the bytes alive
        if len(group) >= engine.group_photos or pixels >= engine.group_pixels:
            yield group
            group, pixels = [], 0
    if group:
        yield group


def _capped(rejected: list[Rejection | None], photos: list[slice]) -> list[Rejection | None]:
    for part in photos:
        accepted = [face for face in range(part.start, part.stop) if rejected[face] is None]
        for face in accepted[MAX_FACES:]:
            rejected[face] = Rejection.TOO_MANY_FACES
    return rejected
