import shutil
from contextlib import ExitStack, chdir
from types import SimpleNamespace

import pytest
from PIL import ImageFilter

from tests import servers
from tests.command import in_this_process, result
from tests.photos import astronaut, folder_of_people, portrait, save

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
