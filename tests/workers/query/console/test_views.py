import csv
import json
import re
from pathlib import Path

from playwright.sync_api import expect

from tests.command import result
from tests.photos import portrait, scene
from tests.workers.query.conftest import HOSTILE
from tests.workers.query.console.conftest import SEARCH_KEY, choose, inspect, sign_in


def title(page):
    return page.get_by_role("heading", level=1)


def press(page, name):
    page.get_by_role("button", name=name).click()


def open_person(page, album, photo):
    page.goto(f"{album.url}/#/person/{album.faces[photo]['person']}")


def test_a_wrong_key_is_told_and_a_search_key_sees_nothing_that_changes(tab, album):
    tab.goto(f"{album.url}/#/people")
    for wrong in ("“s3arch”", "пароль", "plain"):
        sign_in(tab, wrong)
        expect(tab.get_by_role("status")).to_contain_text("Wrong key")
    inspect(tab, "sign-in")
    tab.reload()
    sign_in(tab, f" {SEARCH_KEY} ")
    expect(title(tab)).to_have_text("People")
    expect(tab.get_by_role("navigation").get_by_role("link")).to_have_text(["Search", "People", "Gallery"])
    open_person(tab, album, "ana-0")
    expect(tab.locator("#photos li")).not_to_have_count(0)
    expect(tab.locator("main").get_by_role("button")).to_have_text(["Download the list"])
    expect(tab.locator("main input")).to_have_count(0)
    tab.goto(f"{album.url}/#/enrol")
    expect(title(tab)).to_have_text("Search")
    press(tab, "Sign out")
    expect(title(tab)).to_have_text("Sign in")


def test_people_are_listed_searched_and_paged_and_the_address_keeps_the_search(page, album):
    page.route("**/v1/people?limit=60*", lambda route: route.continue_(url=route.request.url.replace("=60", "=6")))
    page.get_by_role("link", name="People").click()
    cards = page.locator(".people li")
    expect(cards).to_have_count(6)
    expect(cards.first).to_contain_text("Ana Lima")
    press(page, "Show more")
    expect(cards).to_have_count(min(12, album.client.get("/v1/people").json()["total"]))
    inspect(page, "people")
    page.get_by_label("Name", exact=True).fill("IMG")
    expect(cards).to_have_text([re.compile(re.escape(HOSTILE))])
    page.reload()
    expect(cards).to_have_count(1)
    page.get_by_label("Only unnamed").check()
    expect(page.get_by_text("Nobody fits.")).to_be_visible()


def test_a_persons_photos_are_by_date_with_guesses_marked_and_can_be_listed(page, album):
    open_person(page, album, "ana-0")
    expect(page.locator("#photos h2").first).to_have_text("2019")
    expect(page.locator("#photos").get_by_text("Guess")).to_have_count(4)
    inspect(page, "person")
    with page.expect_download() as saved:
        press(page, "Download the list")
    with open(saved.value.path(), encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["photo"] for row in rows] == [
        each["photo"] for each in album.client.get("/v1/photos?person=Ana Lima").json()["photos"]
    ]
    assert (rows[0]["taken"], sum(row["labelled"] == "false" for row in rows)) == ("2019-06-01T12:00:00", 4)


def test_a_path_that_starts_like_a_formula_stays_text_in_the_list(page, album):
    open_person(page, album, "ana-0")
    listed = {"photos": [{"photo": '=1+"1"', "taken": None, "labelled": True}], "next": None}
    page.route("**/v1/photos?*limit=1000*", lambda route: route.fulfill(json=listed))
    with page.expect_download() as saved:
        press(page, "Download the list")
    assert list(csv.reader(Path(saved.value.path()).read_text().splitlines()))[1][0] == '\'=1+"1"'


def test_each_face_of_a_photo_leads_to_its_person(page, album):
    page.goto(f"{album.url}/#/photo?uri={album.faces['pair']['photo']}")
    expect(page.locator("#whole a")).to_have_count(2)
    inspect(page, "photo")
    frame = page.locator("#whole canvas").bounding_box()
    page.mouse.click(frame["x"] + frame["width"] * 66 / 460, frame["y"] + frame["height"] * 85 / 260)
    expect(title(page)).to_have_text(HOSTILE)


def test_people_are_named_merged_and_corrected(page, album):
    for photo in ("9-1", "10-1"):
        open_person(page, album, photo)
        expect(title(page)).to_have_text("Unnamed person")
        page.get_by_label("Name", exact=True).fill("Di / Lee")
        press(page, "Save name")
        if photo == "10-1":
            expect(page.get_by_role("dialog")).to_contain_text("Di / Lee has 3 photos already")
            inspect(page, "merge")
            press(page, "Merge")
        expect(title(page)).to_have_text("Di / Lee")
    expect(page.locator("#photos li")).to_have_count(6)
    for number in (1, 2, 3):
        page.get_by_label(f"/10-{number}.jpg").check()
    press(page, "Not this person (3)")
    expect(page.locator("#photos li")).to_have_text([re.compile("loose/9-")] * 3)


def test_an_erasure_has_a_preview_and_a_receipt(page, album):
    open_person(page, album, "15-1")
    route = f"/v1/faces/{album.faces['15-1']['face_id']}"
    press(page, "Erase…")
    expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_count(3)
    inspect(page, "erase")
    press(page, "Cancel")
    assert album.client.get(route).status_code == 200
    press(page, "Erase…")
    press(page, "Erase 3 faces")
    expect(title(page)).to_have_text("Erased 3 faces")
    inspect(page, "receipt")
    with page.expect_download() as saved:
        press(page, "Download the receipt")
    assert album.faces["15-1"]["face_id"] in json.loads(Path(saved.value.path()).read_text())["face_ids"]
    assert album.client.get(route).status_code == 404
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("no such person")


def test_review_is_settled_from_the_keyboard_and_stays_settled(page, album):
    page.get_by_role("link", name="Review").click()
    question, left = page.locator("#question h2"), page.locator("#question > p").first
    answers = {"Are these the same person? They would be named Bo.": "n", "Is this Ana Lima?": "y", "Is this Cy?": "n"}
    for count in (4, 3, 2):
        expect(left).to_have_text(f"{count} questions open")
        if count == 4:
            inspect(page, "review")
        page.keyboard.press(answers.pop(question.text_content()))
    expect(question).to_have_text("Are these the same person?")
    page.keyboard.press("s")
    expect(question).to_have_text("Only what you skipped is left.")
    page.reload()
    expect(left).to_have_text("1 question open")
    page.keyboard.press("y")
    page.keyboard.type("Eve Sny\n")
    expect(question).to_have_text("Nothing to review.")

    assert album.client.get("/v1/people/Eve Sny").json()["photos"] == 6
    labels = [
        album.client.get(f"/v1/faces/{album.faces[name]['face_id']}").json()["identity"] for name in ("odd", "misfiled")
    ]
    assert labels == ["Ana Lima", None]
    summary = result("cleanup", "--gallery", album.gallery)
    assert summary["same_person"] == []
    assert "odd.jpg" not in str(summary["misfit_faces"])


def test_each_enrolled_photo_gets_a_verdict(page, album):
    page.get_by_role("link", name="Enrol").click()
    page.get_by_label("Name", exact=True).fill("Flo")
    choose(page, portrait(21), scene((200, 200)), portrait(21, 2))
    press(page, "Enrol 3 photos")
    verdicts = page.locator("#verdicts").get_by_role("status")
    expect(verdicts).to_have_text(["Enrolled as Flo", "No face was found in the photo.", "Enrolled as Flo"])
    page.get_by_label("Name", exact=True).fill("Flo's twin")
    choose(page, portrait(21, 3))
    press(page, "Enrol 1 photo")
    expect(verdicts.last).to_have_text("The face matches 'Flo'. Enrol anyway")
    inspect(page, "enrol")
    press(page, "Enrol anyway")
    verdicts.last.get_by_role("link").click()
    expect(title(page)).to_have_text("Flo's twin")
    for name in ("Flo", "Flo's twin"):
        album.client.delete(f"/v1/identities/{name}").raise_for_status()


def test_the_gallery_shows_its_figures_and_all_that_was_left_out(page, album):
    page.get_by_role("link", name="Gallery").click()
    expect(page.get_by_text("About 1 in 100 searches")).to_be_visible()
    expect(page.locator("#jobs li")).not_to_have_count(0)
    inspect(page, "gallery")
    small = album.client.get("/v1/status").json()["rejections"]["too_small"]
    assert small > 20
    page.route("**/v1/rejections/**", lambda route: route.continue_(url=route.request.url.replace("=50", "=10")))
    page.get_by_role("link", name=f"{small} faces: too small").click()
    for shown in range(10, small, 10):
        expect(page.locator("main li")).to_have_count(shown)
        press(page, "Show more")
    expect(page.locator("main li")).to_have_count(small)
    expect(page.get_by_role("button", name="Show more")).to_be_hidden()
    inspect(page, "left-out")
    for link, file in (("1 photo: no face was found", "wall.jpg"), ("1 file: empty", "empty.jpg")):
        page.go_back()
        page.get_by_role("link", name=link).click()
        expect(page.locator("main li")).to_contain_text([file])


def test_the_jobs_add_up_to_the_gallery(album):
    pages = [album.client.get("/v1/jobs?limit=2").json()]
    while cursor := pages[-1]["next"]:
        pages.append(album.client.get("/v1/jobs", params={"limit": 2, "cursor": cursor}).json())
    jobs, status = [job for page in pages for job in page["jobs"]], album.client.get("/v1/status").json()
    assert [sum(job[name] for job in jobs) for name in ("photos", "faces")] == [status["photos"], status["faces"]]
    assert {"edited", "grouped", "calibrated"} <= set(jobs[-1]["did"])
