import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageFilter
from playwright.sync_api import expect

from tests import servers
from tests.photos import encoded, portrait, scene
from tests.workers.query.conftest import HOSTILE
from tests.workers.query.console.conftest import choose, crowd, inspect

ANA, TWO = portrait(2, 10), scene((460, 260), (portrait(4, 4), (20, 20)), (portrait(2, 10), (240, 20)))


def verdict(page):
    return page.locator("#verdict")


def test_all_matches_are_shown_by_person_and_back_returns_to_them(page):
    choose(page, ANA)
    expect(verdict(page)).to_have_text("16 matches: Ana Lima")
    expect(page.locator(".matches li")).to_have_count(16)
    expect(page.locator(".matches .tag")).to_have_count(4)
    inspect(page, "search")
    page.get_by_role("button", name="Show more of these").click()
    expect(page.locator("#nearest li")).to_have_count(8)
    page.get_by_role("link", name="Ana Lima", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Ana Lima")
    page.go_back()
    expect(verdict(page)).to_have_text("16 matches: Ana Lima")


def test_more_matches_come_on_demand(page):
    page.route("**/v1/search?k=24", lambda route: route.continue_(url=route.request.url.replace("k=24", "k=10")))
    choose(page, ANA)
    expect(verdict(page)).to_have_text("Over 10 matches: Ana Lima")
    page.get_by_role("button", name="Show more matches").click()
    expect(verdict(page)).to_have_text("16 matches: Ana Lima")


def test_the_verdict_is_plain_when_nobody_matches(page):
    choose(page, portrait(30))
    expect(verdict(page)).to_have_text("Nobody matched")
    choose(page, portrait(30).filter(ImageFilter.GaussianBlur(7)))
    expect(verdict(page)).to_contain_text("too blurred")
    for photo, sentence in ((scene((99, 99)), "No face was found"), (b"\0\1", "not a photo"), (b"", "empty")):
        choose(page, photo)
        expect(page.get_by_role("status")).to_contain_text(sentence)
        expect(verdict(page)).to_have_count(0)


def test_a_click_in_the_middle_of_any_box_of_a_crowd_picks_that_face(page, album):
    photo = crowd(12, 9, 70)
    faces = album.client.post("/v1/search", content=encoded(photo)).json()["results"][0]["faces"]
    choose(page, photo)
    expect(page.locator("#faces button")).to_have_count(len(faces), timeout=120_000)
    assert len(faces) > 100
    inspect(page, "crowd")
    for number, face in enumerate(faces, 1):
        frame = page.locator("#probe canvas").bounding_box()
        across, down = np.reshape(face["box"], (2, 2)).mean(axis=0) * frame["width"] / photo.width
        page.mouse.click(frame["x"] + across, frame["y"] + down)
        assert page.locator("#faces [aria-pressed=true]").get_attribute("aria-label") == f"Face {number}"


def test_the_same_file_can_be_chosen_again(page, tmp_path):
    (path := tmp_path / "ana.jpg").write_bytes(encoded(ANA))
    page.route("**/v1/search?*", lambda route: route.abort(), times=1)
    page.locator("input[type=file]").set_input_files(path)
    expect(page.get_by_role("status")).to_contain_text("did not answer")
    assert page.locator("input[type=file]").input_value() == ""
    page.locator("input[type=file]").set_input_files(path)
    expect(verdict(page)).to_contain_text("Ana Lima")


def test_the_chosen_face_stays_when_the_hits_are_narrowed_and_the_keyboard_shows_where_it_is(page):
    page.set_viewport_size({"width": 390, "height": 664})
    choose(page, TWO)
    expect(verdict(page)).to_be_in_viewport(ratio=1)
    first = verdict(page).text_content()
    page.locator("input[type=file]").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    second = page.locator("#faces button").last
    expect(second).to_have_css("outline-style", "solid")
    assert {first.partition(": ")[2], verdict(page).text_content().partition(": ")[2]} == {"Ana Lima", HOSTILE}
    page.get_by_label("One photo for each person").check()
    expect(second).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".matches li")).to_have_count(1)


def test_a_search_shows_that_it_runs_and_a_slow_reply_is_dropped(page):
    held = []
    page.route("**/v1/search?*", lambda route: held.append(route), times=1)
    choose(page, ANA)
    expect(page.get_by_role("status")).to_have_text("Searching…")
    with page.expect_event("requestfailed", lambda sent: "/search" in sent.url):
        choose(page, portrait(30))
    expect(verdict(page)).to_have_text("Nobody matched")
    held[0].continue_()
    page.get_by_role("link", name="Search").click()
    expect(verdict(page)).to_have_text("Nobody matched")


@pytest.mark.parametrize(
    ("reply", "sentence"),
    [
        (None, "The server did not answer."),
        ({"status": 502, "body": "<h1>Bad Gateway</h1>"}, "The server did not answer."),
        ({"status": 429, "json": {"error": {"code": "too_many_requests", "message": "queue"}}}, "The server is busy."),
        ({"status": 503, "json": {"error": {"code": "unavailable", "message": "log"}}}, "just now"),
    ],
)
def test_trouble_with_the_server_is_told_in_a_sentence(page, reply, sentence):
    page.route("**/v1/**", lambda route: route.fulfill(**reply) if reply else route.abort())
    choose(page, ANA)
    expect(page.get_by_role("status")).to_contain_text(sentence)
    page.get_by_role("link", name="Gallery").click()
    expect(page.get_by_role("button", name="Try again")).to_be_visible()
    expect(page.get_by_role("status")).to_contain_text(sentence)
    page.unroute_all()
    page.get_by_role("button", name="Try again").click()
    expect(page.get_by_role("heading", name="Error rate")).to_be_visible()


@pytest.mark.parametrize("kind", ["WEBP", "TIFF", "AVIF"])
def test_a_turned_photo_is_shown_upright_with_its_box_on_the_face(page, kind):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    choose(page, encoded(scene((520, 260), (ANA, (300, 20))).rotate(90, expand=True), kind, exif=exif))
    expect(verdict(page)).to_contain_text("Ana Lima")
    frame, box = (page.locator(f"#probe {tag}").bounding_box() for tag in ("canvas", "button"))
    assert frame["width"] / frame["height"] == pytest.approx(2, abs=0.02)
    assert 520 * (box["x"] + box["width"] / 2 - frame["x"]) / frame["width"] == pytest.approx(346, abs=15)


def test_a_heic_photo_is_drawn(page, test_data):
    page.get_by_role("link", name="Enrol").click()
    choose(page, min((test_data / "data/formats/heic").iterdir(), key=os.path.getsize).read_bytes(), name="a.heic")
    expect(page.locator("#verdicts .drawn")).to_have_count(1)


def test_colours_are_brought_from_the_photos_profile_into_srgb(album):
    """The profile is sRGB's with the red and blue primaries exchanged."""
    usual = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = usual.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    reply = album.client.post(
        "/v1/preview", content=encoded(Image.new("RGB", (9, 9), (200, 0, 0)), "PNG", icc_profile=swapped)
    )
    assert Image.open(io.BytesIO(reply.content)).getpixel((4, 4)) == pytest.approx((0, 0, 200), abs=6)


def test_an_empty_gallery_says_so_in_every_view(tab, gallery):
    with servers.query_worker("--model", "dlib") as (client, _):
        tab.goto(str(client.base_url))
        choose(tab, ANA)
        expect(tab.get_by_text("The gallery has no faces yet.")).to_be_visible()
        for view, sentence in (
            ("People", "no people yet"),
            ("Review", "Nothing to review"),
            ("Gallery", "Nothing was left out"),
        ):
            tab.get_by_role("link", name=view, exact=True).click()
            expect(tab.get_by_text(sentence)).to_be_visible()
        expect(tab.get_by_role("button", name="Sign out")).to_be_hidden()
        tab.get_by_role("link", name="The HTTP API").click()
        expect(tab.get_by_text("/v1/search/vectors").first).to_be_visible()
    assert "Traceback" not in Path("worker.log").read_text()
