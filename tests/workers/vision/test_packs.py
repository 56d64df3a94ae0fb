import hashlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

from index.files import file_digest
from schemas.errors import ModelError
from schemas.options import Device, Quality
from tests import servers
from tests.photos import astronaut, encoded, hopper, portrait
from workers.vision.conversion import export_onnx
from workers.vision.devices import open_engine
from workers.vision.embedder import Embedder
from workers.vision.geometry import Detections
from workers.vision.packs import find_pack
from workers.vision.photo import Photo
from workers.vision.pipeline import Pipeline
from workers.vision.weights import Download, from_hub


def embedder_and_crops(pack, dlib, cache, bfloat16=False):
    engine = open_engine(Device.CPU, 1)
    if bfloat16 and not engine.half:
        pytest.skip("needs a processor with bfloat16")
    engine.half, engine.tunes = "bfloat16" if bfloat16 else None, False
    embedder = Embedder(pack, engine, cache)
    photos = [Photo(encoded(image)) for image in (astronaut(), hopper(), portrait(1))]
    return embedder, embedder.crops(photos, Detections.joined([faces[:1] for faces in dlib.detect(photos)]))


def assert_agree(ours, theirs):
    theirs = np.reshape(theirs, ours.shape)
    assert ((ours * theirs).sum(axis=1) / np.linalg.norm(theirs, axis=1)).min() > 0.9999
    assert ours[0] @ ours[1] < 0.99  # or any preprocessing would pass


def test_the_dlib_pack_tells_people_apart(dlib):
    photos = [encoded(portrait(person, number)) for person in range(1, 21) for number in (1, 2)]
    vectors = np.array([faces.vectors[0] for faces in dlib.process(photos, Quality.STANDARD)])
    assert (vectors[::2] @ vectors[1::2].T).argmax(axis=1).tolist() == list(range(20))


def test_bfloat16_gives_nearly_the_same_vectors_and_the_same_in_any_batch(dlib, cache):
    exact, crops = embedder_and_crops(find_pack("dlib"), dlib, cache)
    quick, _ = embedder_and_crops(find_pack("dlib"), dlib, cache, bfloat16=True)
    vectors = quick.embed(crops)
    assert not np.array_equal(vectors, exact.embed(crops))
    assert_agree(vectors, exact.embed(crops))
    assert np.array_equal(quick.embed(crops * 5), np.tile(vectors, (5, 1)))


def test_a_network_that_bfloat16_would_spoil_runs_in_32_bits(dlib, cache, tmp_path):
    torch.manual_seed(0)
    first, second = torch.nn.Conv2d(3, 16, 16, 16), torch.nn.Conv2d(16, 16, 7)
    with torch.no_grad():  # a large offset that the next layer takes away again
        first.bias += 500
        second.bias -= 500 * second.weight.sum((1, 2, 3))
    export_onnx(torch.nn.Sequential(first, second, torch.nn.Flatten()), 112, path := tmp_path / "offset.onnx")
    exact, crops = embedder_and_crops(find_pack(str(path)), dlib, cache)
    chosen, _ = embedder_and_crops(find_pack(str(path)), dlib, cache, bfloat16=True)
    assert np.array_equal(chosen.embed(crops), exact.embed(crops))


def test_the_dlib_layout_agrees_with_dlib(dlib, cache):
    reference = pytest.importorskip("dlib", reason="needs the peers extra")
    pack = find_pack("dlib")
    embedder, crops = embedder_and_crops(pack, dlib, cache)
    model = reference.face_recognition_model_v1(str(pack.embedder.path))
    assert_agree(embedder.embed(crops), [np.array(model.compute_face_descriptor(crop)) for crop in crops])


def test_the_sface_layout_agrees_with_opencv(dlib, cache, test_data):
    path = str(test_data / "models/peers/mobilefacenet_sface_layout.onnx")
    embedder, crops = embedder_and_crops(find_pack(path), dlib, cache)
    reference = cv2.FaceRecognizerSF.create(path, "")
    assert_agree(embedder.embed(crops), [reference.feature(crop[..., ::-1].copy()).copy() for crop in crops])


def test_the_arcface_layout_agrees_with_insightface(dlib, cache, test_data):
    zoo = pytest.importorskip("insightface.model_zoo", reason="needs the peers extra")
    path = str(test_data / "models/mobilefacenet/mobilefacenet.onnx")
    embedder, crops = embedder_and_crops(find_pack(path), dlib, cache)
    reference = zoo.get_model(path, providers=["CPUExecutionProvider"])
    assert_agree(embedder.embed(crops), reference.get_feat([crop[..., ::-1].copy() for crop in crops]))


def test_the_facenet_layout_agrees_with_facenet_pytorch(dlib, cache, tmp_path):
    from facenet_pytorch import InceptionResnetV1, fixed_image_standardization

    torch.manual_seed(0)
    reference = InceptionResnetV1(classify=True, num_classes=5)
    for layer in reference.modules():
        layer.momentum = 1.0  # one pass sets the batch statistics; untouched, every face gets the same vector
    with torch.no_grad():
        images = np.stack([np.asarray(portrait(person).resize((160, 160))) for person in range(1, 9)])
        reference(fixed_image_standardization(torch.from_numpy(images).permute(0, 3, 1, 2).float()))
        torch.save(reference.state_dict(), tmp_path / "seeded.pt", _use_new_zipfile_serialization=False)  # as published
        reference.eval().classify = False

        published = Download((tmp_path / "seeded.pt").as_uri(), file_digest(tmp_path / "seeded.pt"))
        pack = replace(find_pack("facenet"), embedder=published)
        embedder, crops = embedder_and_crops(pack, dlib, cache)
        batch = fixed_image_standardization(torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).float())
        assert_agree(embedder.embed(crops), reference(batch).numpy())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the files of a folder as the Hugging Face hub would, and notes each GET request."""
    folder, requests = tmp_path / "hub", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            if self.command == "GET":
                requests.append(path)
            return str(folder / path.rpartition("/")[2])

        def send_header(self, name, value):
            super().send_header(name, 99 if name == "Content-Length" and "cut-short" in self.path else value)

        def end_headers(self):
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", '"1"')
            super().end_headers()

    with servers.handled_by(Handler) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        yield url, folder, requests


def test_a_download_happens_once(hub, tmp_path):
    url, folder, requests = hub
    (folder / "w.onnx").write_bytes(b"weights")
    download = Download(f"{url}/w.onnx", hashlib.sha256(b"weights").hexdigest())
    with ThreadPoolExecutor(4) as threads:
        assert {path.read_bytes() for path in threads.map(download.fetch, [tmp_path] * 4)} == {b"weights"}
    assert requests == ["/w.onnx"]


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(("name", "cause"), [("w.onnx", "wrong checksum"), ("absent.onnx", "HTTP 404")])
def test_a_failed_download_keeps_nothing_and_names_the_offline_choices(hub, tmp_path, name, cause, on_hub):
    url, folder, _ = hub
    (folder / "w.onnx").write_bytes(b"a captive portal's page")
    download = from_hub("some/pack", name, "0" * 64) if on_hub else Download(f"{url}/{name}", "0" * 64)
    with pytest.raises(ModelError, match=f"(?s){cause}.*--model dlib"):
        download.fetch(tmp_path)
    assert [path.name for path in (tmp_path / "downloads").iterdir() if path.suffix != ".lock"] == []


def test_what_a_killed_download_has_left_goes_with_the_next(hub, tmp_path):
    _, folder, _ = hub
    (folder / "w.onnx").write_bytes(b"weights")
    download = from_hub("some/pack", "w.onnx", hashlib.sha256(b"weights").hexdigest())
    with (
        mock.patch("pathlib.Path.replace", side_effect=KeyboardInterrupt),
        mock.patch("shutil.rmtree"),
        pytest.raises(KeyboardInterrupt),
    ):
        download.fetch(tmp_path)

    def stored():
        return [path for path in (tmp_path / "downloads").iterdir() if path.suffix != ".lock"]

    assert stored()
    assert [download.fetch(tmp_path)] == stored()


def test_a_download_that_is_cut_short_fails(hub, tmp_path):
    url, folder, _ = hub
    (folder / "cut-short.pt").write_bytes(b"weights")
    with pytest.raises(ModelError, match="Cannot download"):
        Download(f"{url}/cut-short.pt", hashlib.sha256(b"weights").hexdigest()).fetch(tmp_path)


def test_a_hub_that_refuses_fails_at_once_and_a_file_placed_by_hand_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{servers.free_port()}")
    download = from_hub("some/pack", "w.onnx", hashlib.sha256(b"weights").hexdigest())
    started = time.monotonic()
    with pytest.raises(ModelError, match="refused") as failure:
        download.fetch(tmp_path)
    assert time.monotonic() - started < 15  # the hub client's retries would take 23 s
    assert len(str(failure.value).splitlines()) == 2

    (tmp_path / "downloads/w.onnx").write_bytes(b"weights")
    assert download.fetch(tmp_path).read_bytes() == b"weights"


def test_the_default_pack_downloads_and_runs(hub, test_data, tmp_path, mobilefacenet):
    """With the real detector, and other weights in SFace's layout."""
    _, folder, requests = hub
    shutil.copy(test_data / "models/mobilefacenet/face_detection_yunet_2023mar.onnx", folder)
    shutil.copy(
        test_data / "models/peers/mobilefacenet_sface_layout.onnx", folder / "face_recognition_sface_2021dec.onnx"
    )
    pack = find_pack("sface")
    embedder = replace(pack.embedder, sha256=file_digest(folder / pack.embedder.name))
    pipeline = Pipeline(replace(pack, embedder=embedder), tmp_path)

    engine = open_engine(Device.CPU, 1)
    engine.tunes = False  # each file would be rounded in its own way
    both = (Pipeline(each._pack, each._cache, engine) for each in (pipeline, mobilefacenet))
    (ours,), (same_weights,) = (each.process([encoded(hopper())], Quality.OFF) for each in both)
    assert ours.vectors[0] @ same_weights.vectors[0] > 0.9999
    assert requests[1] == "/opencv/face_recognition_sface/resolve/main/face_recognition_sface_2021dec.onnx"


def test_a_fingerprint_follows_the_weights_and_not_their_place(tmp_path):
    for name, data in (("a", b"one"), ("b", b"one"), ("c", b"two")):
        (tmp_path / f"{name}.onnx").write_bytes(data)
    (tmp_path / "pack.toml").write_text('[detector]\nkind = "mtcnn"\n[embedder]\nkind = "arcface"\nfile = "a.onnx"')
    a, b, c = (find_pack(str(tmp_path / name)).fingerprint() for name in (".", "b.onnx", "c.onnx"))
    assert a == b != c


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name = ", "Cannot read"),
        ('[detector]\nkind = "mtcnn"\n[embedder]\nkind = "dlib"\nfile = "e"\n[strangers]\nmean = "0"', "numbers mean"),
        ('[embedder]\nkind = "arcface"\nfile = "e.onnx"', r'kind = "yunet" or "mtcnn" under \[detector\]'),
        ('[detector]\nkind = "mtcnn"\n[embedder]\nkind = "arcface"\nfile = "gone.onnx"', "gone.onnx"),
        ('[detector]\nkind = "mtcnn"\n[embedder]\nkind = "arcface"\nfile = "pack.toml"', "not an ONNX network"),
    ],
)
def test_a_broken_pack_is_explained(tmp_path, cache, text, cause):
    (tmp_path / "pack.toml").write_text(text)
    with pytest.raises(ModelError, match=cause):
        Pipeline(find_pack(str(tmp_path)), cache)


def test_facenet_is_checked_by_its_digest_and_keeps_the_fingerprint_that_galleries_have_stored(tmp_path):
    pack = find_pack("facenet")
    assert pack.fingerprint() == "a9ff751bee8bd92db2feb111d652f708"
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads" / pack.embedder.name).write_bytes(b"other weights")
    with pytest.raises(ModelError, match="published checksum"):
        pack.embedder.fetch(tmp_path)
