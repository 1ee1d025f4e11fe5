"""The page in a real browser: Chromium from PATH, driven by Playwright."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from PIL import Image

from nhlora_hf import Classifier
from nhlora_hf.review.heat import overlaid
from nhlora_hf.review.page import Block, Section, fitted, page_text, pictures
from tests.review.test_command import HOSTILE, inbox, labelled_photos, sheet
from tests.support import tiny

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MILKS = ["Arla-Ecological-Medium-Fat-Milk", "Arla-Ecological-Medium-Fat-Milk-Lactose-Free"]
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")


@contextmanager
def browser_page(width=375):
    """A page without a network, which must log no error. `page.context.new_page()` is a second tab."""
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        context = browser.new_context(viewport={"width": width, "height": 700}, offline=True)
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda message: problems.append(message.text))
        yield context.new_page()
        browser.close()
    assert problems == []


@pytest.fixture
def page():
    with browser_page() as page:
        yield page


@pytest.fixture
def groups_page(tmp_path):
    """Two groups of twelve images, whose two likeliest classes have long names that begin alike."""
    photo = Image.new("RGB", (1600, 1200), "teal")
    card = pictures(photo, overlaid(photo.resize((256, 192)), torch.rand(4, 4).numpy(), 0, 1)) | {
        "top": [(name, 0.5) for name in MILKS],
        "novelty": 0.9,
    }
    rows = [[f"/photos/{row}.png", "", ""] for row in range(24)]
    blocks = [Block(f"group {n + 1}", list(range(12 * n, 12 * n + 12)), is_group=True) for n in range(2)]
    sections = fitted([Section("groups", "Candidate classes", "", blocks)], 24)
    text = page_text(
        sections, rows, MILKS, lambda row: card | {"name": rows[row][0], "suspect": False}, labelled=False, notes=[]
    )
    (tmp_path / "review.html").write_text(text, encoding="utf-8")
    return (tmp_path / "review.html").as_uri()


def labels(page, tmp_path):
    download(page, tmp_path / "labels.csv")
    return [row["label"] for row in sheet(tmp_path)]


def download(page, path):
    with page.expect_download() as started:
        page.get_by_role("button", name="Download labels.csv").click()
    started.value.save_as(path)
    return path


def test_a_group_is_named_and_a_label_corrected_and_both_sheets_are_learnt(page, run, tmp_path):
    classifier = Classifier.load(run)
    found = classifier.review(inbox(tmp_path / "inbox"), tmp_path / "new", max_images=12)
    size = len(found["groups"][0]["paths"])
    page.goto((tmp_path / "new/review.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.evaluate("[...document.querySelectorAll('.card img')].every((image) => image.naturalWidth)")
    card = page.locator(".group .card").first
    assert not card.locator(".heat").is_visible()
    page.get_by_label("heat maps").check()
    assert card.locator(".heat").is_visible() and page.locator("header .key").is_visible()
    page.get_by_label("Name of group 1").fill(HOSTILE)
    card.get_by_label("leave out").check()
    page.reload()
    assert page.get_by_role("status").inner_text().startswith(f"{size - 1} labelled")
    sheet = download(page, tmp_path / "downloads/labels.csv")
    assert '"=' not in sheet.read_text(encoding="utf-8") and page.title().startswith("Review")
    classifier.learn(sheet, tmp_path / "v2", effort="head")
    assert classifier.inspect()["images"][HOSTILE] == size - 1
    assert classifier.predict(tiny.images("green 0", 1, "test"))[0].label == HOSTILE

    classifier.review(labelled_photos(tmp_path / "photos"), tmp_path / "old", max_images=12)
    page.goto((tmp_path / "old/review.html").as_uri())
    page.locator("#suspects .card", has_text="wrong.png").get_by_text("looks like blue 1").click()
    assert page.locator("#errors .card", has_text="wrong.png").locator(".label").input_value() == "blue 1"
    before = classifier.inspect()["images"]
    classifier.learn(download(page, tmp_path / "downloads/labels (1).csv"), tmp_path / "v3", effort="head")
    added = [classifier.inspect()["images"][name] - before[name] for name in ("red 0", "blue 1")]
    assert added == [8, 8]


def test_a_stray_press_is_marked_and_can_be_taken_back_and_names_and_photos_show_whole(page, groups_page, tmp_path):
    page.goto(groups_page)
    card = page.locator(".card").nth(1)
    assert card.locator(".choice span").evaluate_all("(all) => all.every((e) => e.scrollWidth <= e.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.get_by_label("Name of group 1").press_sequentially("oat")
    choice = card.locator(".choice").last
    choice.click()
    assert card.get_by_text("Overrides the group").is_visible() and page.get_by_text("1 with a label of").is_visible()
    assert labels(page, tmp_path)[:3] == ["oat", MILKS[1], "oat"]
    for take_back in (choice, card.get_by_text("Reset"), page.get_by_text("Undo")):
        take_back.click()
        assert card.locator(".label").input_value() == "" and not card.locator(".own").is_visible()
        choice.click()
    page.get_by_text("Undo").click()
    assert labels(page, tmp_path) == ["oat"] * 12 + [""] * 12

    card.locator(".picture").click()
    large = page.locator("dialog .photo")
    assert large.bounding_box()["width"] > 300 and page.locator("dialog .key").is_visible()
    assert large.evaluate("(image) => image.decode().then(() => image.naturalWidth)") == 640
    page.keyboard.press("Escape")
    assert not large.is_visible()


def test_two_tab_presses_pass_a_group_and_keys_label_it(page, groups_page, tmp_path):
    page.goto(groups_page)
    page.get_by_label("Name of group 1").focus()
    keys = "a Tab 1 ArrowRight x ArrowDown l b Enter ArrowLeft 2 Delete Tab c Tab x Control+z"
    for key in keys.split():
        page.keyboard.press(key)
    assert labels(page, tmp_path) == [MILKS[0], "", "a", "b", *["a"] * 8, *["c"] * 12]


def test_two_tabs_keep_each_others_edits(page, groups_page, tmp_path):
    other = page.context.new_page()
    page.goto(groups_page)
    other.goto(groups_page)
    page.get_by_label("Name of group 1").fill("first")
    other.get_by_label("Name of group 2").fill("second")
    page.get_by_label("Label of photos/0.png").fill("own")
    other.get_by_text("24 labelled").wait_for()
    page.get_by_text("24 labelled").wait_for()
    other.reload()
    assert labels(page, tmp_path) == labels(other, tmp_path) == ["own", *["first"] * 11, *["second"] * 12]


def test_a_browser_that_stores_nothing_says_so_and_still_gives_the_sheet(page, groups_page, tmp_path):
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    page.goto(groups_page)
    page.get_by_label("Name of group 2").fill("oat")
    assert page.get_by_role("alert").is_visible() and labels(page, tmp_path) == [""] * 12 + ["oat"] * 12
