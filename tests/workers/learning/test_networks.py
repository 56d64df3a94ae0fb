from unittest import mock

import numpy as np
import pytest
import torch

from schemas.options import Architecture, Device, Loss
from tests.photos import portrait
from workers.learning import loop
from workers.learning.architectures import PatchNet, network_for
from workers.learning.loop import Schedule, fit
from workers.learning.losses import loss_for
from workers.learning.pack_writing import EMBEDDER, describe
from workers.vision.conversion import export_onnx
from workers.vision.devices import open_engine
from workers.vision.embedder import FEEDS, Embedder
from workers.vision.packs import find_pack
from workers.vision.torch_engine import Fed

CPU = torch.device("cpu")
LABELS = np.array([0, 0, 1, 1])
CROPS = np.array([portrait(1 + person, 1 + row).resize((112, 112)) for row, person in enumerate(LABELS)])


@pytest.mark.parametrize(
    ("architecture", "convolutions", "millions", "width"),
    [
        ("iresnet18", 17, 24.0, 512),
        ("iresnet50", 49, 43.6, 512),
        ("iresnet100", 99, 65.2, 512),
        ("mobilefacenet", 17, 1.0, 128),
    ],
)
def test_each_architecture_has_its_papers_size(architecture, convolutions, millions, width):
    with torch.device("meta"):
        network = network_for(Architecture(architecture)).eval()
        assert network(torch.zeros(2, 3, 112, 112)).shape == (2, width)
        assert network[0](torch.zeros(1, 3, 112, 112)).shape == ((1, 64, 112, 112) if width == 512 else (1, 64, 56, 56))
    assert sum(each.numel() for each in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)
    assert sum(getattr(each, "kernel_size", 0) == (3, 3) for each in network.modules()) == convolutions


def test_deepid_reads_its_third_and_fourth_layers_over_patches_and_their_mirrors():
    assert PatchNet(39, 31).hidden.weight.shape == (160, 3 * 2 * 60 + 2 * 1 * 80)
    network, image = network_for(Architecture.DEEPID).eval(), torch.rand(1, 3, 112, 112)
    assert network(image).shape == (1, 5 * 2 * 160)
    assert torch.allclose(network(image)[:, 800:], network(image.flip(3))[:, :800])


@pytest.mark.parametrize(
    "architecture", [pytest.param(each, marks=[pytest.mark.slow] * each.endswith("0")) for each in Architecture]
)
def test_each_architecture_learns_and_exports_to_a_pack_that_agrees_with_torch(architecture, tmp_path, cache):
    torch.manual_seed(0)
    fed = Fed(network_for(architecture), FEEDS["arcface"])
    loss = loss_for(Loss.ARCFACE, torch.randn(2, fed(torch.from_numpy(CROPS[:2]))[0].shape[1]), 64, None)
    with mock.patch("torch.save", return_value=None):  # up to 800 MB an epoch
        history = fit(
            fed,
            loss,
            lambda rows, _: torch.from_numpy(CROPS[rows]),
            LABELS,
            Schedule(3, 0, 4, 1e-4, 0),
            tmp_path / "state",
            CPU,
        )
    assert history[-1] < history[0]

    export_onnx(fed.network, 112, tmp_path / EMBEDDER)
    describe(tmp_path, 'a "name"', "arcface", None)
    with torch.inference_mode():
        expected = torch.nn.functional.normalize(fed(torch.from_numpy(CROPS[:3]))[0]).numpy()
    engine = open_engine(Device.CPU, 2)
    engine.half = None
    packed = Embedder(find_pack(str(tmp_path)), engine, cache)
    assert packed.embed(list(CROPS[:3])) == pytest.approx(expected, abs=1e-4)


def test_a_run_that_is_resumed_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    def run(name):
        torch.manual_seed(0)
        network = Fed(network_for(Architecture.DEEPID), FEEDS["arcface"])
        loss = loss_for(Loss.COSFACE, torch.randn(2, 800), 64, None)
        return fit(
            network,
            loss,
            lambda rows, _: torch.from_numpy(CROPS[rows]),
            LABELS,
            Schedule(3, 1, 2, 1e-3, 0),
            tmp_path / name,
            CPU,
        )

    with monkeypatch.context() as patch:
        patch.setattr(loop, "rate_at", lambda progress, real=loop.rate_at: real(progress) if progress < 0.6 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("broken")
    assert len(torch.load(tmp_path / "broken")[2]) == 2
    assert run("broken") == run("unbroken")
