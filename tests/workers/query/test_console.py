"""The console and the API's page, in headless Chromium. Screenshots are left in the test's folder."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.photos import portrait, save, scene
from tests.workers.query.conftest import HOSTILE


@pytest.fixture
def page(served):
    if not shutil.which("chromium"):
        pytest.skip("needs `chromium` on the PATH")
    trouble = []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.on(
            "request",
            lambda sent: sent.url.removeprefix("blob:").startswith((served.url, "data:")) or trouble.append(sent.url),
        )
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
        expect.set_options(timeout=30_000)
        yield page
    assert trouble == []


def test_a_person_can_search_pick_a_face_and_see_what_was_left_out(page, served, tmp_path):
    page.goto(served.url)
    expect(page.locator("#status")).to_contain_text("identities4")
    probe = save(scene((400, 200), (portrait(4, 2), (20, 40)), (portrait(2, 5), (160, 40))), tmp_path / "two.jpg")
    page.locator("#file").set_input_files(probe)
    first = page.locator("#hits li").first
    expect(first).to_contain_text(" matchp2")
    page.wait_for_function("() => [...document.querySelectorAll('#hits img')].every((image) => image.naturalWidth)")

    image, box = (page.locator(f"#probe {tag}").last.bounding_box() for tag in ("img", "button"))
    assert 20 < 400 * (box["x"] + box["width"] / 2 - image["x"]) / image["width"] < 112
    page.locator("#probe button").last.click()
    expect(first).to_contain_text(HOSTILE)
    expect(page.locator("#hits img")).to_have_count(10)

    page.get_by_text("Failed photos: empty (1)").click()
    expect(page.locator("#examples")).to_contain_text("empty.jpg")
    page.get_by_text("Rejected faces: blurry (1)").click()
    expect(page.locator("#examples")).to_contain_text("soft.jpg")
    page.screenshot(path=tmp_path / "console.png", full_page=True)

    page.locator("#file").set_input_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"text"})
    expect(page.locator("#message")).to_contain_text("not_an_image")


def test_the_api_page_needs_no_internet(page, served, tmp_path):
    page.goto(f"{served.url}/docs")
    expect(page.get_by_text("/v1/search/vectors").first).to_be_visible()
    page.screenshot(path=tmp_path / "docs.png")
