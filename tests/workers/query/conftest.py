import os
import shutil
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ImageFilter

from tests import servers
from tests.command import in_this_process, result
from tests.photos import astronaut, folder_of_people, portrait, save
from workers.learning.joint_bayes import Head
from workers.learning.pack_writing import EMBEDDER, add_head, describe

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """A query worker without keys, over a gallery that tests must leave as it is."""
    root = tmp_path_factory.mktemp("served")
    photos, gallery = folder_of_people(root / "photos", 3, 3), root / "gallery"
    save(portrait(4), photos / HOSTILE / "1.jpg")
    save(astronaut().filter(ImageFilter.GaussianBlur(6)), photos / "soft.jpg")
    (photos / "empty.jpg").touch()
    with in_this_process(), chdir(root):
        result("ingest", photos, "--gallery", gallery, "--model", "dlib", "--labels", "folders")
        result("reindex", "--gallery", gallery)
    with ExitStack() as stack:
        with chdir(root):
            client, _ = stack.enter_context(servers.query_worker("--gallery", gallery))
        yield SimpleNamespace(client=client, url=str(client.base_url), root=root, photos=photos, gallery=gallery)


@pytest.fixture
def editable(served, gallery):
    """The client of another worker, over a copy of that gallery, which commands use too."""
    shutil.copytree(served.gallery, gallery, ignore=shutil.ignore_patterns("leases", "audit"))
    with servers.query_worker(FACEDEX_SOURCE=str(served.photos)) as (client, _):
        yield client


@pytest.fixture
def other_pack(tmp_path, dlib):
    """MobileFaceNet where it is at hand, and otherwise dlib's network with a head."""
    if data := os.environ.get("FACEDEX_TEST_DATA"):
        return Path(data, "models/mobilefacenet")
    (folder := tmp_path / "pack").mkdir()
    add_head(dlib.embedder.onnx, Head(np.zeros(128), np.eye(128)[:, ::-2]), folder / EMBEDDER)
    describe(folder, "halved", "dlib", None)
    return folder
