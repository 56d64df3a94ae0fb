"""From a photo's bytes to its faces: decode, detect, align, filter, embed."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from schemas.arrays import Floats, Ints, Mask
from schemas.errors import PhotoError
from schemas.options import Device, Quality, Rejection
from workers.vision.conversion import mtcnn_onnx
from workers.vision.embedder import Embedder
from workers.vision.engine import Engine, open_engine
from workers.vision.geometry import Detections, by_prominence, unnested
from workers.vision.mtcnn import Mtcnn
from workers.vision.packs import Pack
from workers.vision.photo import Photo
from workers.vision.quality import Measures, measure, rejections, scores
from workers.vision.yunet import YuNet

MIN_FACE = 40  # px
MAX_FACES = 1000  # embedded from one photo; the least prominent of the rest are rejected
_MIN_FACE_SHARE = 0.02  # of the long side, for the first look at a large photo
_LAST_LOOK = 2 / 3  # of the smallest wanted face: in a crowd, a detector at its very limit would miss a few
_GROUP_PHOTOS = 32
_NEAR = 1.25  # sizes within this factor count as alike


@dataclass(frozen=True)
class Faces:
    """The faces of one photo, the main face first."""

    boxes: Ints  # (n, 4), within the photo
    landmarks: Floats  # (n, 5, 2)
    detection_scores: Floats
    measures: Measures
    quality: Floats
    rejected: list[Rejection | None]
    levels: list[Quality]  # those that would reject exactly the same faces for the same reasons
    embedded: Mask  # which faces have a row in `vectors`
    vectors: Floats

    def __len__(self) -> int:
        return len(self.boxes)


class Pipeline:
    """Holds a pack's loaded networks. One thread may use it at a time."""

    def __init__(self, pack: Pack, cache: Path, device: Device | Engine = Device.AUTO, threads: int = 1) -> None:
        cv2.setNumThreads(1)  # its calls here are too small to share out
        self._engine = engine = open_engine(device, threads) if isinstance(device, Device) else device
        self.detector = (
            YuNet(engine, pack.yunet.fetch(cache), cache) if pack.yunet else Mtcnn(engine, mtcnn_onnx(cache))
        )
        self.embedder = Embedder(pack, engine, cache)

    def process(
        self, photos: Iterable[bytes], level: Quality, min_face: int | None = None, embed_rejected: bool = False
    ) -> Iterator[Faces | PhotoError]:
        """Yield one result for each photo, in order. Each stage works on a group of photos at a time."""

        def results(group: list[Photo | PhotoError]) -> list[Faces | PhotoError]:
            try:
                faces = iter(
                    self._faces([each for each in group if isinstance(each, Photo)], level, min_face, embed_rejected)
                )
                return [next(faces) if isinstance(each, Photo) else each for each in group]
            except PhotoError as error:  # damage shows only in decoding, and must cost no other photo
                return [error.with_traceback(None)] if len(group) == 1 else [results([each])[0] for each in group]

        groups, lanes = _groups(photos, self._engine.group_pixels), self._engine.lanes
        if lanes == 1:
            yield from itertools.chain.from_iterable(map(results, groups))
            return
        with ThreadPoolExecutor(lanes) as threads:
            running = deque(threads.submit(results, group) for group in itertools.islice(groups, lanes))
            while running:
                running.extend(threads.submit(results, group) for group in itertools.islice(groups, 1))
                yield from running.popleft().result()

    def detect(self, photos: Sequence[Photo], min_face: int | None = None) -> list[Detections]:
        """Each photo's faces, the main one first. Without `min_face`, a large photo gets a coarse look first."""
        finest = min_face or MIN_FACE
        sizes = [min_face or max(MIN_FACE, _MIN_FACE_SHARE * photo.long_side) for photo in photos]
        found = []
        for photo, wanted, faces in zip(photos, sizes, self.detector.detect(photos, sizes), strict=True):
            if not len(faces) and wanted > _NEAR * finest:  # "no face" deserves a second opinion
                wanted = max(finest, wanted / 1.5)
                (faces,) = self.detector.detect([photo], [wanted])
            # A face near the limit of a look suggests that there are others beyond it.
            while wanted > _NEAR * finest and ((faces.sizes < _NEAR * wanted) & (faces.sizes >= finest)).any():
                wanted = max(_LAST_LOOK * finest, wanted / 2)
                faces = unnested(Detections.joined([*self.detector.detect([photo], [wanted]), faces]))
            order = by_prominence(faces, photo.size)
            # Far below the wanted size, which faces are found is a matter of luck.
            found.append(faces[order[faces.sizes[order] >= finest / 2]])
        return found

    def _faces(self, photos: list[Photo], level: Quality, min_face: int | None, embed_rejected: bool) -> list[Faces]:
        by_photo = self.detect(photos, min_face)
        bounds = np.cumsum([0, *map(len, by_photo)])
        parts = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        found = Detections.joined(by_photo)
        owners = [photo for photo, faces in zip(photos, by_photo, strict=True) for _ in range(len(faces))]

        measures = measure(owners, found)
        quality = scores(measures)
        verdicts = {each: _capped(rejections(measures, each, min_face or MIN_FACE), parts) for each in Quality}
        embedded = np.array([reason is None for reason in verdicts[Quality.OFF if embed_rejected else level]], bool)
        vectors = self.embedder.embed(self.embedder.crops(list(itertools.compress(owners, embedded)), found[embedded]))

        rows = np.cumsum([0, *embedded])
        limits = np.reshape([photo.size * 2 for photo in owners], (-1, 4))
        boxes = np.clip(found.boxes.round(), 0, limits).astype(np.int64)
        return [
            Faces(
                boxes=boxes[part],
                landmarks=found.landmarks[part],
                detection_scores=found.scores[part],
                measures=Measures(*(values[part] for values in measures)),
                quality=quality[part],
                rejected=verdicts[level][part],
                levels=[each for each in Quality if verdicts[each][part] == verdicts[level][part]],
                embedded=embedded[part],
                vectors=vectors[rows[part.start] : rows[part.stop]],
            )
            for part in parts
        ]


def _groups(photos: Iterable[bytes], most_pixels: int) -> Iterator[list[Photo | PhotoError]]:
    group: list[Photo | PhotoError] = []
    pixels = 0
    for data in photos:
        try:
            group.append(photo := Photo(data))
            pixels += photo.pixels
        except PhotoError as error:
            group.append(error.with_traceback(None))  # a traceback would keep the bytes alive
        if len(group) >= _GROUP_PHOTOS or pixels >= most_pixels:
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
