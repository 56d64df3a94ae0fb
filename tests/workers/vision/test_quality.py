import numpy as np
import pytest
from PIL import Image, ImageFilter

from schemas.options import Quality
from tests.photos import astronaut, encoded
from workers.vision.geometry import Detections
from workers.vision.photo import Photo
from workers.vision.quality import measure, rejections, scores


@pytest.fixture(scope="module")
def face(dlib):
    return dlib.detect([Photo(encoded(astronaut()))])[0][:1]


def judged(image, face, level=Quality.STANDARD):
    """With the face's place given, so that the filter is tested and not the detector."""
    measures = measure([Photo(encoded(image, "PNG"))], face)
    return rejections(measures, level, 40)[0], scores(measures)[0]


def in_profile(face):
    landmarks = face.landmarks.copy()
    landmarks[0, 2, 0] += 40
    return Detections(face.boxes, landmarks, face.scores)


FAULTS = {
    "too_small": lambda image, face: (image.resize((128, 128)), face.scaled(0.25)),
    "blurry": lambda image, face: (image.filter(ImageFilter.GaussianBlur(8)), face),
    "extreme_pose": lambda image, face: (image, in_profile(face)),
    "bad_exposure": lambda image, face: (image.point(lambda value: value // 25), face),
    "low_confidence": lambda image, face: (image, Detections(face.boxes, face.landmarks, face.scores * 0.62)),
    "cut_off": lambda image, face: (image.crop((236, 0, 512, 512)), face.moved(-236, 0)),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_each_fault_is_named_and_lowers_the_score(face, reason):
    spoiled = FAULTS[reason](astronaut(), face)
    assert judged(*spoiled)[0] == reason
    assert judged(*spoiled, Quality.OFF)[0] is None
    assert 0 <= judged(*spoiled)[1] < 0.7 < 0.9 < judged(astronaut(), face)[1] <= 1


def test_a_burnt_out_face_is_badly_exposed(face):
    assert judged(astronaut().point(lambda value: min(255, value * 4)), face)[0] == "bad_exposure"


@pytest.mark.parametrize("level", [Quality.STANDARD, Quality.STRICT])
def test_a_darker_face_is_judged_the_same(face, level):
    """A third of the grey level is a tenth of the reflected light: more than the whole range of human skin."""
    darker = Image.fromarray((np.asarray(astronaut()) / 3).round().astype(np.uint8))
    assert judged(darker, face, level) == (None, pytest.approx(judged(astronaut(), face)[1], abs=0.01))


def test_strict_rejects_what_standard_lets_through(dlib):
    small = encoded(astronaut().resize((215, 215), Image.Resampling.LANCZOS))
    (standard,), (strict,) = (dlib.process([small], level) for level in (Quality.STANDARD, Quality.STRICT))
    assert (standard.rejected[0], strict.rejected[0]) == (None, "too_small")
    assert (standard.levels, strict.levels) == ([Quality.OFF, Quality.STANDARD], [Quality.STRICT])
