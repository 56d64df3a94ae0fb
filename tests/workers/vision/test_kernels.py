import platform
from functools import partial

import numpy as np
import openvino as ov
import pytest
import torch

from schemas.options import Quality
from tests.photos import astronaut, encoded, hopper
from workers.vision import kernels
from workers.vision.embedder import Embedder
from workers.vision.geometry import Detections
from workers.vision.openvino_engine import OpenVinoEngine
from workers.vision.packs import find_pack
from workers.vision.photo import Photo
from workers.vision.pipeline import Pipeline


@pytest.mark.parametrize(
    ("seconds", "chosen"),
    [([1, 0.9, 0.7], 2), ([1, 0.9, 1.05], 1), ([1, 0.99, 0.98], 0), ([1, 0.9, 0.89], 1), ([1, 2, 3], 0)],
)
def test_a_later_form_has_to_be_clearly_quicker_and_a_slow_spell_does_not_count(seconds, chosen):
    def call(number):
        spell = 10 if number == chosen and len(spent) < 2 * len(seconds) else 1
        spent.append(spell * seconds[number])

    spent = []
    assert kernels.quickest([partial(call, number) for number in range(len(seconds))], lambda: sum(spent)) == chosen


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are x86-64's")
def test_blocked_kernels_are_chosen_once_and_find_the_same_faces(test_data, tmp_path, monkeypatch):
    def faces(tunes):
        engine = OpenVinoEngine(1)
        engine.half, engine.tunes = None, tunes
        pipeline = Pipeline(find_pack(str(test_data / "models/mobilefacenet")), tmp_path, engine)
        return list(pipeline.process([encoded(astronaut()), encoded(hopper())], Quality.STANDARD))

    monkeypatch.setattr(OpenVinoEngine, "in_integers", lambda _, onnx, *__: onnx)
    monkeypatch.setattr(kernels, "quickest", lambda _: 1)
    faces(True)
    monkeypatch.setattr(kernels, "quickest", None)
    for plain, blocked in zip(faces(False), faces(True), strict=True):
        assert blocked.landmarks == pytest.approx(plain.landmarks, abs=0.01)
        assert np.vecdot(blocked.vectors, plain.vectors).min() > 0.99999

    (detector,) = (path for path in tmp_path.glob("onnx/*.xml") if path.with_suffix(".bin").stat().st_size < 1 << 20)
    config = {"PERF_COUNT": True, "INFERENCE_PRECISION_HINT": "f32"}
    request = ov.Core().compile_model(detector, "CPU", config).create_infer_request()
    request.infer(np.zeros(request.get_input_tensor().shape, np.float32))
    assert {"jit_avx2_1x1_f32", "jit_avx512_1x1_f32"} & {layer.exec_type for layer in request.profiling_info}


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="bfloat16 needs AVX-512, at least")
def test_blocked_kernels_keep_the_vectors_in_bfloat16(test_data, tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "quickest", lambda _: 1)
    pack, plain, tuned = find_pack(str(test_data / "models/mobilefacenet")), OpenVinoEngine(1), OpenVinoEngine(1)
    plain.half, plain.tunes, tuned.half = None, False, "bfloat16"
    exact, blocked = Pipeline(pack, tmp_path, plain), Embedder(pack, tuned, tmp_path)
    photos = [Photo(path.read_bytes()) for path in sorted((test_data / "data/lfw").glob("B*/*_0001.jpg"))[:20]]
    crops = exact.embedder.crops(photos, Detections.joined([faces[:1] for faces in exact.detect(photos)]))
    assert blocked.half
    assert np.vecdot(blocked.embed(crops), exact.embedder.embed(crops)).min() > 0.9995
