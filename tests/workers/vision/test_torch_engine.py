"""The GPU engine on torch's CPU device against OpenVINO, and on CUDA against torch's CPU device."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from index import gpus
from schemas.errors import GpuError, ModelError
from schemas.options import Device, Quality
from tests.photos import astronaut, encoded, hopper, portrait, scene
from workers.learning.joint_bayes import Head
from workers.learning.pack_writing import add_head
from workers.vision import devices
from workers.vision.conversion import export_onnx, mtcnn_onnx, yunet_onnx
from workers.vision.devices import open_engine
from workers.vision.embedder import FEEDS, Embedder
from workers.vision.engine import Engine, Feed
from workers.vision.packs import find_pack
from workers.vision.pipeline import Pipeline
from workers.vision.sheets import sheets
from workers.vision.torch_engine import TorchEngine
from workers.vision.torch_graph import TorchGraph

CROPS = [np.array(portrait(person).resize((112, 112))) for person in range(1, 8)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Compared(NamedTuple):
    ours: TorchEngine
    reference: Engine
    least_cosine: float


def reference_for(device):
    engine = TorchEngine("cpu") if device == "cuda" else open_engine(Device.CPU, 1)
    engine.half, engine.tunes = None, False
    return engine


@pytest.fixture(params=[*DEVICES, pytest.param("cpu half", marks=pytest.mark.slow)])
def engines(request):
    device = request.param.split()[0]
    half = request.param != "cpu"
    return Compared(TorchEngine(device, half), reference_for(device), 0.999 if half else 0.9999)


@pytest.mark.parametrize("model", ["dlib", "mobilefacenet", "peers/mobilefacenet_sface_layout.onnx"])
def test_a_pack_finds_the_same_faces_and_vectors(engines, model, request, cache):
    pack = find_pack(model if model == "dlib" else str(request.getfixturevalue("test_data") / "models" / model))
    pair = scene((300, 150), (portrait(1), (10, 10)), (portrait(2), (150, 20)))
    photos = [*map(encoded, (astronaut(), pair, scene((64, 64)))), b"no photo", encoded(hopper())]
    engines.ours.group_photos = 2  # so that groups run side by side, and must keep their order
    ours, theirs = (list(Pipeline(pack, cache, each).process(photos, Quality.STANDARD)) for each in engines[:2])
    assert str(ours.pop(3)) == str(theirs.pop(3))
    assert list(map(len, ours)) == list(map(len, theirs)) == [1, 2, 0, 1]
    for a, b in zip(ours, theirs, strict=True):
        assert np.abs(a.boxes - b.boxes).max(initial=0) <= 1
        assert ((a.vectors * b.vectors).sum(axis=1) > engines.least_cosine).all()


def test_facenet_with_a_head_agrees_too(engines, tmp_path):
    from facenet_pytorch import InceptionResnetV1

    torch.manual_seed(0)
    crops = [np.array(portrait(person).resize((160, 160))) for person in (1, 2)]
    export_onnx(InceptionResnetV1(), 160, path := tmp_path / "net.onnx")
    add_head(path, Head(np.zeros(512), np.random.default_rng(0).standard_normal((512, 16))), path)
    ours, theirs = (each.load(path, replace(FEEDS["facenet"], half=bool(each.half)))(crops)[0] for each in engines[:2])
    assert (torch.cosine_similarity(torch.tensor(ours), torch.tensor(theirs)) > engines.least_cosine).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("detector", ["yunet", "mtcnn"])
def test_an_image_on_a_sheet_gives_what_it_gives_alone(device, detector, request, cache):
    if detector == "yunet":
        weights = find_pack(str(request.getfixturevalue("test_data") / "models/mobilefacenet")).yunet.fetch(cache)
        onnx, feed, stride, padded = yunet_onnx(weights, cache, (8, 16, 32)), Feed(), 32, True
    else:
        onnx, feed, stride, padded = mtcnn_onnx(cache)[0], Feed(mean=(127.5,) * 3, spread=128), 2, False
    sizes = [(96, 96), (300, 202), (14, 14), (96, 96), (2100, 40), (510, 512), (77, 131)]
    images = [np.array(astronaut().resize(size)) for size in sizes]
    scan = TorchEngine(device).load_scanner(onnx, feed, stride, padded)
    together = {
        number: its for numbers, outputs in scan(images) for number, *its in zip(numbers, *outputs, strict=True)
    }
    alone = reference_for(device).load_scanner(onnx, feed, stride, padded)
    for number, image in enumerate(images):
        ((_, outputs),) = alone([image])
        for ours, (theirs,) in zip(together[number], outputs, strict=True):
            assert ours.shape == theirs.shape
            edge = -1 if not padded and len(image) % 2 else None  # MTCNN pools an odd last row with the black beside it
            assert np.abs(ours - theirs)[:, :edge, :edge].max() < (0.05 if device == "cuda" else 0.001)


@given(st.lists(st.tuples(st.integers(1, 2500), st.integers(1, 700)), max_size=30), st.sampled_from([2, 32]))
def test_every_image_gets_one_tile_of_its_own(shapes, stride):
    laid = list(sheets(shapes, stride, 1 << 22))
    placed = sorted((tile.number, (tile.height, tile.width)) for sheet in laid for tile in sheet.tiles)
    assert placed == list(enumerate(shapes))
    for sheet in laid:
        for tile in sheet.tiles:
            assert tile.top % stride == tile.left % stride == 0
            assert tile.top + tile.height <= sheet.height
            assert tile.left + tile.width <= sheet.width
        for a, b in itertools.combinations(sheet.tiles, 2):
            assert max(b.top - a.top - a.height, b.left - a.left - a.width) >= stride


@pytest.fixture
def small_network(tmp_path):
    export_onnx(torch.nn.Sequential(torch.nn.Conv2d(3, 4, 112), torch.nn.Flatten()), 112, tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.mark.parametrize("device", DEVICES)
def test_threads_with_batches_of_any_size_get_their_own_results(device, small_network):
    (expected,) = reference_for(device).load(small_network, FEEDS["arcface"])(CROPS)
    network, random = TorchEngine(device).load(small_network, FEEDS["arcface"]), np.random.default_rng(0)
    chosen = [random.integers(len(CROPS), size=size) for size in random.permutation([1, 3, 5, 13, 50, 129, 300] * 3)]
    with ThreadPoolExecutor(3) as threads:
        for rows, (vectors,) in zip(
            chosen, threads.map(lambda rows: network([CROPS[n] for n in rows]), chosen), strict=True
        ):
            assert vectors == pytest.approx(expected[rows], abs=0.005)


@pytest.mark.parametrize("device", DEVICES)
def test_a_network_that_overflows_16_bits_runs_in_32(device, cache, tmp_path):
    norm = torch.nn.BatchNorm2d(3)
    norm.running_var.fill_(1e6)
    norm.weight.data.fill_(1e3)
    export_onnx(torch.nn.Sequential(norm, torch.nn.Conv2d(3, 4, 112), torch.nn.Flatten()), 112, tmp_path / "net.onnx")
    pack = find_pack(str(tmp_path / "net.onnx"))
    ours, theirs = (Embedder(pack, each, cache) for each in (TorchEngine(device, half=True), reference_for(device)))
    assert not ours.half
    assert ours.embed(CROPS) == pytest.approx(theirs.embed(CROPS), abs=0.005)


@pytest.mark.parametrize("room", [2, 0])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA error: out of memory"),
    ],
)
def test_running_out_of_memory_halves_the_batch_for_good(small_network, monkeypatch, room, error):
    def cramped(self, images, real=TorchGraph.forward):
        sizes.append(len(images))
        if len(images) > room:
            raise error
        return real(self, images)

    network, sizes = TorchEngine("cpu").load(small_network, FEEDS["arcface"]), []
    (expected,) = network(CROPS)
    monkeypatch.setattr(TorchGraph, "forward", cramped)
    if room:
        assert network(CROPS)[0] == pytest.approx(expected, abs=1e-4)
        sizes.clear()
        network(CROPS)
        assert sizes == [2, 2, 2, 1]
    else:
        with pytest.raises(GpuError, match="too little free memory"):
            network(CROPS)


@pytest.mark.gpu
def test_a_gpu_that_is_nearly_full_gives_the_same_results(tmp_path):
    wide = torch.nn.Conv2d(3, 512, 1), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    export_onnx(torch.nn.Sequential(*wide), 112, tmp_path / "net.onnx")  # 26 MB a layer for each crop
    (expected,) = TorchEngine("cpu").load(tmp_path / "net.onnx", FEEDS["arcface"])(CROPS)
    network = TorchEngine("cuda").load(tmp_path / "net.onnx", FEEDS["arcface"])
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e9) / torch.cuda.mem_get_info()[1])
    try:
        (vectors,) = network(CROPS * 40)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert vectors == pytest.approx(np.tile(expected, (40, 1)), abs=0.005)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with..."),
        RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update..."),
        AssertionError("Torch not compiled with CUDA enabled"),
    ],
)
def test_a_card_that_cannot_run_a_kernel_is_passed_over_unless_it_was_asked_for(monkeypatch, error):
    monkeypatch.setattr(gpus, "visible", lambda: [gpus.Gpu(0, 16 << 30, 7)])
    monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))
    monkeypatch.setattr(devices, "_kernel_fault", devices._kernel_fault.__wrapped__)
    assert devices.chosen_device(Device.AUTO) is Device.CPU
    assert str(error)[:36] in devices.gpu_fault()
    with pytest.raises(GpuError, match=str(error)[:36]):
        devices.chosen_device(Device.CUDA)


@pytest.mark.gpu
def test_the_driver_and_torch_agree_on_the_card():
    card, properties = gpus.visible()[0], torch.cuda.get_device_properties(0)
    assert (card.memory, card.generation) == (properties.total_memory, properties.major)
    assert gpus.free_memory(card) == pytest.approx(torch.cuda.mem_get_info()[0], rel=0.05)
    with gpus.withheld():
        assert devices.chosen_device(Device.AUTO) is Device.CPU


def test_an_operation_that_it_lacks_is_named(tmp_path):
    export_onnx(torch.nn.Softplus(), 8, tmp_path / "net.onnx")
    with pytest.raises(ModelError, match="Softplus"):
        TorchGraph(tmp_path / "net.onnx")
