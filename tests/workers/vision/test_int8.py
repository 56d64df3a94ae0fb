import platform
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from tests.photos import astronaut, encoded, hopper
from workers.vision import kernels
from workers.vision.conversion import export_onnx
from workers.vision.embedder import FEEDS, Embedder
from workers.vision.geometry import Detections
from workers.vision.openvino_engine import OpenVinoEngine
from workers.vision.packs import find_pack
from workers.vision.photo import Photo

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="8 bits are used on x86-64 only")


def engine_with(tunes):
    engine = OpenVinoEngine(1)
    engine.half, engine.tunes = None, tunes
    return engine


def layers_in_8_bits(network, cache):
    path = engine_with(True).in_integers(network, FEEDS["arcface"], cache)
    return sum(node.op_type == "FakeQuantize" for node in onnx.load(path, format="protobuf").graph.node)


def test_most_of_a_real_network_runs_in_8_bits_and_keeps_its_vectors_of_colour_photos(
    test_data, tmp_path, dlib, monkeypatch
):
    monkeypatch.setattr(kernels, "quickest", lambda calls: len(calls) - 1)
    cache = tmp_path / "cache"
    pack = find_pack(str(test_data / "models/mobilefacenet"))
    exact, rounded = (Embedder(pack, engine_with(tunes), cache) for tunes in (False, True))
    paths = sorted((test_data / "data/lfw").glob("B*/*_0001.jpg"))[:30]
    photos = [Photo(data) for data in (encoded(astronaut()), encoded(hopper()), *map(Path.read_bytes, paths))]
    crops = exact.crops(photos, Detections.joined([faces[:1] for faces in dlib.detect(photos)]))
    vectors = rounded.embed(crops)
    cosines = np.vecdot(exact.embed(crops), vectors)
    assert layers_in_8_bits(exact.onnx, cache) > 15
    assert cosines.min() > 0.996
    assert 0.9985 < cosines.mean() < 0.99999
    assert rounded.embed(crops[:1])[0] @ vectors[0] > 0.9999  # alone as in a batch


class Residue(nn.Module):
    """What is left of its input once the leading digits are gone, so that any rounding changes it wholly."""

    def forward(self, values):
        return torch.sin(3000 * values)


@pytest.mark.parametrize(
    ("kernel", "last", "layers"), [(1, nn.Identity(), 1), (1, Residue(), 0), (3, nn.Identity(), 0)]
)
def test_only_pointwise_layers_that_keep_the_vectors_are_rounded(cache, kernel, last, layers):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 16, 3, stride=8), nn.ReLU()
    export_onnx(nn.Sequential(*stem, nn.Conv2d(16, 32, kernel, bias=True), last, nn.Flatten()), 112, Path("net.onnx"))
    assert layers_in_8_bits(Path("net.onnx"), cache) == layers
