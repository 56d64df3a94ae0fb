"""The GPU engine against the CPU one: on torch's CPU device, and on CUDA where there is one."""

import numpy as np
import pytest
import torch

from schemas.errors import ModelError
from schemas.options import Device, Quality
from tests.photos import astronaut, encoded, hopper, portrait, scene
from workers.learning.joint_bayes import Head
from workers.learning.pack_writing import add_head
from workers.vision import pipeline as pipeline_module
from workers.vision.conversion import export_onnx
from workers.vision.devices import open_engine
from workers.vision.embedder import FEEDS
from workers.vision.packs import find_pack
from workers.vision.pipeline import Pipeline
from workers.vision.torch_engine import TorchEngine
from workers.vision.torch_graph import TorchGraph

CROPS = np.array([portrait(person).resize((112, 112)) for person in range(1, 8)])


@pytest.fixture(
    params=["cpu", pytest.param("cpu half", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def engine(request):
    """With the least cosine that its precision should reach."""
    return TorchEngine(
        request.param.split()[0], half=request.param != "cpu"
    ), 0.999 if request.param == "cpu" else 0.995


@pytest.mark.parametrize("model", ["dlib", "mobilefacenet", "peers/mobilefacenet_sface_layout.onnx"])
def test_a_pack_finds_the_same_faces_and_vectors(engine, model, request, cache, monkeypatch):
    pack = find_pack(model if model == "dlib" else str(request.getfixturevalue("test_data") / "models" / model))
    pair = scene((300, 150), (portrait(1), (10, 10)), (portrait(2), (150, 20)))
    photos = [*map(encoded, (astronaut(), pair, scene((64, 64)))), b"no photo", encoded(hopper())]
    monkeypatch.setattr(
        pipeline_module, "_GROUP_PHOTOS", 1
    )  # so that groups run side by side, and must keep their order
    ours, theirs = (
        list(Pipeline(pack, cache, each).process(photos, Quality.STANDARD)) for each in (engine[0], Device.CPU)
    )
    assert str(ours.pop(3)) == str(theirs.pop(3))
    assert list(map(len, ours)) == list(map(len, theirs)) == [1, 2, 0, 1]
    for a, b in zip(ours, theirs, strict=True):
        assert np.abs(a.boxes - b.boxes).max(initial=0) <= 2
        assert ((a.vectors * b.vectors).sum(axis=1) > engine[1]).all()


def test_facenet_with_a_head_agrees_too(engine, tmp_path):
    from facenet_pytorch import InceptionResnetV1

    torch.manual_seed(0)
    crops = np.array([portrait(person).resize((160, 160)) for person in (1, 2)])
    export_onnx(InceptionResnetV1(), 160, path := tmp_path / "net.onnx")
    add_head(path, Head(np.zeros(512), np.random.default_rng(0).standard_normal((512, 16))), path)
    ours, theirs = (each.load(path, FEEDS["facenet"])(crops)[0] for each in (engine[0], open_engine(Device.CPU, 1)))
    assert (torch.cosine_similarity(torch.tensor(ours), torch.tensor(theirs)) > engine[1]).all()


@pytest.fixture
def small_network(tmp_path):
    export_onnx(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 112), torch.nn.Flatten()), 112, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.mark.parametrize("room", [2, 0])
def test_running_out_of_memory_halves_the_batch_for_good(small_network, monkeypatch, room):
    def cramped(self, images, real=TorchGraph.forward):
        sizes.append(len(images))
        if len(images) > room:
            raise torch.OutOfMemoryError
        return real(self, images)

    network, sizes = TorchEngine("cpu").load(small_network, FEEDS["arcface"]), []
    (expected,) = network(CROPS)
    monkeypatch.setattr(TorchGraph, "forward", cramped)
    if room:
        assert network(CROPS)[0] == pytest.approx(expected, abs=1e-4)
        network(CROPS[:2])
        assert sizes == [7, 3, *[1] * 9]
    else:
        with pytest.raises(ModelError, match="too little free memory"):
            network(CROPS)


def test_an_operation_that_it_lacks_is_named(tmp_path):
    export_onnx(torch.nn.Softplus(), 8, tmp_path / "net.onnx")
    with pytest.raises(ModelError, match="Softplus"):
        TorchGraph(tmp_path / "net.onnx")
