"""The console in headless Chromium. Each view's screenshots are left in its test's folder."""

import shutil
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from index.objects.opening import open_objects
from index.people.neighbours import leads_of
from index.tables.job import Job
from index.tables.segments import Edit
from schemas.tables import Lead
from tests import servers
from tests.command import in_this_process, result
from tests.people import people_of
from tests.photos import encoded, portrait, save, scene
from tests.workers.query.conftest import HOSTILE

AXE = Path(__file__).parents[4] / "node_modules/axe-core/axe.min.js"
ADMIN_KEY, SEARCH_KEY = "ключ", "s3arch"


def crowd(columns, rows, width, people=range(1, 41)):
    size = width, width * 112 // 92
    tiles = [
        (
            portrait(people[at % len(people)], 1 + at // len(people) % 10).resize(size),
            (at % columns * size[0], at // columns * size[1]),
        )
        for at in range(columns * rows)
    ]
    return scene((columns * size[0], rows * size[1]), *tiles)


def _lay_out(named, loose):
    for number in range(16):
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = (
            f"{2019 + number % 2}:06:{1 + number:02d} 12:00:00"
        )
        (folder := named / "Ana Lima" if number < 12 else loose).mkdir(parents=True, exist_ok=True)
        image = scene((260 + 20 * number, 260), (portrait(2, 1 + number % 9), (20, 20)))
        (folder / f"ana-{number}.jpg").write_bytes(encoded(image, exif=exif))
    for name, person, numbers in (
        (HOSTILE, 4, (1, 2)),
        ("Bo", 5, (1, 2, 3)),
        ("Bob", 5, (4, 5)),
        ("Cy", 6, (1, 2, 3, 4)),
    ):
        for number in numbers:
            save(portrait(person, number), named / name / f"{number}.jpg")
    save(portrait(13), named / "Cy/misfiled.jpg")
    save(portrait(14), named / "Ana Lima/odd.jpg")
    for person in (9, 10, 11, 12, 15):
        for number in (1, 2, 3):
            save(portrait(person, number), loose / f"{person}-{number}.jpg")
    save(scene((460, 260), (portrait(4, 3), (20, 20)), (portrait(6, 5), (240, 20))), loose / "pair.jpg")
    save(crowd(10, 7, 40, range(34, 41)), loose / "far away.jpg")
    save(scene((200, 200)), loose / "wall.jpg")
    (loose / "empty.jpg").touch()


@pytest.fixture(scope="package")
def album(tmp_path_factory):
    """A worker with keys. Tests may change the people that no other test looks at."""
    root = tmp_path_factory.mktemp("album")
    named, loose, gallery = root / "named", root / "loose", root / "gallery"
    _lay_out(named, loose)
    with in_this_process(), chdir(root):
        result("ingest", named, "--gallery", gallery, "--model", "dlib", "--labels", "folders")
        result("ingest", loose, "--gallery", gallery)
        result("cleanup", "--gallery", gallery)
    faces = {Path(face["photo"]).stem: face for face in people_of(open_objects(str(gallery))).values()}
    with Job(open_objects(str(gallery))) as job:  # in place of whatever merges grouping has suggested
        ends = (pa.chunked_array([[faces[name]["face_id"]]]) for name in ("11-1", "12-1"))
        leads = leads_of(Lead.MERGE, *ends, np.ones(1, np.float32))
        stored = pa.concat_tables([leads[:0], *job.view.scan("leads", leads.column_names)])
        job.apply(
            lambda _: (Edit({"leads": leads}, {"leads": stored.filter(stored["kind"].to_numpy() == Lead.MERGE)}), None)
        )
    with ExitStack() as stack:
        with chdir(root):
            keys = {"FACEDEX_ADMIN_KEYS": ADMIN_KEY, "FACEDEX_SEARCH_KEYS": SEARCH_KEY}
            client, _ = stack.enter_context(servers.query_worker("--gallery", gallery, **keys))
        client.headers = {b"authorization": f"Bearer {ADMIN_KEY}".encode()}
        yield SimpleNamespace(client=client, url=str(client.base_url), faces=faces, gallery=gallery)


@pytest.fixture(scope="package")
def browser():
    if not (shutil.which("chromium") and AXE.exists()):
        pytest.skip("needs `chromium` on the PATH, and `make lint` to have installed axe-core")
    with servers.chromium() as chromium:
        expect.set_options(timeout=60_000)
        yield chromium


@pytest.fixture
def tab(browser):
    """Fails on a script's error, a breach of the content policy, or a request to another host."""
    trouble = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        own = "http://127.0.0.1:", "data:"
        page.on("request", lambda sent: sent.url.removeprefix("blob:").startswith(own) or trouble.append(sent.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        page.on(
            "console",
            lambda line: (
                line.type == "error" and "Failed to load resource" not in line.text and trouble.append(line.text)
            ),
        )
        yield page
    assert trouble == []


def sign_in(page, key):
    page.get_by_label("Key").fill(key)
    page.get_by_role("button", name="Sign in").click()


@pytest.fixture
def page(tab, album):
    tab.goto(album.url)
    sign_in(tab, ADMIN_KEY)
    expect(tab.get_by_role("heading", name="Search")).to_be_visible()
    return tab


def choose(page, *photos, name="photo.jpg"):
    """Each photo is an image or a file's bytes."""
    contents = [photo if isinstance(photo, bytes) else encoded(photo) for photo in photos]
    page.locator("input[type=file]").set_input_files(
        [{"name": name, "mimeType": "", "buffer": each} for each in contents]
    )


def inspect(page, name):
    """Take screenshots on a desktop and on a phone, on both of which the view must fit and pass axe-core."""
    page.evaluate(AXE.read_text())
    for width, scheme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        expect(page.locator(".busy:visible")).to_have_count(0)
        servers.wait_until(lambda: page.evaluate(_ALL_DRAWN))
        page.screenshot(path=f"{name}-{width}.png")
        faults = [
            each for each in page.evaluate("axe.run()")["violations"] if each["impact"] in ("serious", "critical")
        ]
        assert [(each["id"], each["nodes"][0]["html"]) for each in faults] == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width


_ALL_DRAWN = """[...document.querySelectorAll('.face:not(.drawn, .missing)')].every((face) => {
    const { top, left, width } = face.getBoundingClientRect();
    return !width || top > innerHeight || left > innerWidth || top < 0;
})"""
