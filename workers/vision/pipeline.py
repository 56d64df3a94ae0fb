"""From a photo's bytes to its faces: decode, detect, align, filter, embed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from schemas.arrays import Floats, Ints, Mask, Pixels
from schemas.errors import PhotoError
from schemas.options import Device, Quality, Rejection
from workers.vision.conversion import mtcnn_onnx
from workers.vision.embedder import Embedder
from workers.vision.engine import open_engine
from workers.vision.geometry import Detections, by_prominence
from workers.vision.mtcnn import Mtcnn
from workers.vision.packs import Pack
from workers.vision.photo import Photo
from workers.vision.quality import Measures, measure, rejections, scores
from workers.vision.yunet import YuNet

MIN_FACE = 40  # px
MAX_FACES = 1000  # embedded from one photo; the least prominent of the rest are rejected
_MIN_FACE_SHARE = 0.02  # of the long side, for the first look at a large photo
_BATCH = 16  # crops gathered, across photos, before the embedder runs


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

    def __init__(self, pack: Pack, cache: Path, device: Device = Device.AUTO, threads: int = 1) -> None:
        cv2.setNumThreads(1)  # its calls here are too small to share out
        engine = open_engine(device, threads)
        self.detector = YuNet(engine, pack.yunet.fetch(cache)) if pack.yunet else Mtcnn(engine, mtcnn_onnx(cache))
        self.embedder = Embedder(pack, engine, cache)

    def process(
        self, photos: Iterable[bytes], level: Quality, min_face: int | None = None, embed_rejected: bool = False
    ) -> Iterator[Faces | PhotoError]:
        """Yield one result for each photo, in order. Only crops are held from one photo to the next."""
        waiting: list[Faces | PhotoError] = []
        crops: list[Pixels] = []
        for data in photos:
            try:
                faces, its_crops = self._look(Photo(data), level, min_face, embed_rejected)
            except PhotoError as error:
                waiting.append(error.with_traceback(None))  # a traceback would keep the pixels alive
                continue
            waiting.append(faces)
            crops += its_crops
            if len(crops) >= _BATCH:
                yield from self._embedded(waiting, crops)
                waiting, crops = [], []
        yield from self._embedded(waiting, crops)

    def detect(self, photo: Photo, min_face: int | None = None) -> Detections:
        """Without `min_face`, start coarse and look again for as long as smaller faces show."""
        finest = min_face or MIN_FACE
        wanted = min_face or max(MIN_FACE, _MIN_FACE_SHARE * photo.long_side)
        faces = self.detector.detect(photo, wanted)
        if not len(faces) and wanted > 1.25 * finest:  # "no face" deserves a second opinion
            wanted = max(finest, wanted / 1.5)
            faces = self.detector.detect(photo, wanted)
        while wanted > 1.25 * finest and ((faces.sizes < 1.25 * wanted) & (faces.sizes >= finest)).any():
            wanted = max(finest, wanted / 2)
            faces = self.detector.detect(photo, wanted)
        # Far below the wanted size, which faces are found is a matter of luck.
        faces = faces[faces.sizes >= finest / 2]
        return faces[by_prominence(faces, photo.size)]

    def _look(
        self, photo: Photo, level: Quality, min_face: int | None, embed_rejected: bool
    ) -> tuple[Faces, list[Pixels]]:
        found = self.detect(photo, min_face)
        measures = measure(photo, found)
        verdicts = {each: _capped(rejections(measures, each, min_face or MIN_FACE)) for each in Quality}
        embedded = np.array([reason is None for reason in verdicts[Quality.OFF if embed_rejected else level]], bool)
        faces = Faces(
            boxes=np.clip(found.boxes.round(), 0, photo.size * 2).astype(np.int64),
            landmarks=found.landmarks,
            detection_scores=found.scores,
            measures=measures,
            quality=scores(measures),
            rejected=verdicts[level],
            levels=[each for each in Quality if verdicts[each] == verdicts[level]],
            embedded=embedded,
            vectors=np.empty((0, self.embedder.dimension), np.float32),
        )
        return faces, self.embedder.crops(photo, found[embedded])

    def _embedded(self, results: list[Faces | PhotoError], crops: list[Pixels]) -> Iterator[Faces | PhotoError]:
        vectors = self.embedder.embed(crops)
        for result in results:
            if isinstance(result, Faces):
                own, vectors = np.split(vectors, [result.embedded.sum()])
                yield replace(result, vectors=own)
            else:
                yield result


def _capped(rejected: list[Rejection | None]) -> list[Rejection | None]:
    accepted = [face for face, reason in enumerate(rejected) if reason is None]
    for face in accepted[MAX_FACES:]:
        rejected[face] = Rejection.TOO_MANY_FACES
    return rejected
