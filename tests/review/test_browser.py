"""The page in a real browser: Chromium from PATH, driven by Playwright."""

import shutil

import pytest

from nhlora_hf import Classifier
from tests.review.test_command import HOSTILE, inbox, labelled_photos
from tests.support import tiny

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 375, "height": 700}, offline=True)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        yield page
        browser.close()
    assert problems == []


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
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    card = page.locator(".group .card").first
    assert not card.locator(".heat").is_visible()
    card.locator(".picture").click()
    assert card.locator(".heat").is_visible()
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
    classifier.learn(
        download(page, tmp_path / "downloads/labels (1).csv"), tmp_path / "v3", replace=True, effort="head"
    )
    assert [classifier.inspect()["images"][name] for name in ("red 0", "blue 1", "blue 2")] == [8, 8, 9]
