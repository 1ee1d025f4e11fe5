"""Each screen in Chromium, driven as a user would, and checked by axe."""

import re
import zipfile

import pytest
from PIL import ImageOps
from playwright.sync_api import expect, sync_playwright

from nhlora_hf import Classifier
from tests.review.test_browser import CHROMIUM
from tests.studio.conftest import PATIENCE, eventually
from tests.support import processes, tiny

AXE = processes.ROOT / "frontend/node_modules/axe-core/axe.min.js"
CLASSES = ["blue", "green", "red"]
pytestmark = pytest.mark.skipif(not (CHROMIUM and AXE.exists()), reason="needs chromium, and `npm ci` in frontend/")
expect.set_options(timeout=1000 * PATIENCE / 3)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        camera = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=camera)


@pytest.fixture
def page(browser, studio):
    """It must raise no error, and ask no other host for anything."""
    context, problems = browser.new_context(viewport={"width": 1280, "height": 800}), []
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("request", lambda own: re.match(r"http://127\.0\.0\.1:|data:", own.url) or problems.append(own.url))
    page = context.new_page()
    page.goto(studio.address)
    yield page
    context.close()
    assert problems == []


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).first.click()


def visit(page, name):
    page.get_by_role("link", name=name).first.click()


def choose(page, scope, button, files):
    with page.expect_file_chooser() as chooser:
        press(scope, button)
    chooser.value.set_files(files)


def says(page, text):
    expect(page.get_by_text(text).first).to_be_visible()


def learn(page, version):
    press(page, "Learn")
    says(page, f"Version {version} is ready")


def assert_accessible(page):
    """On a laptop in the light, and on a phone in the dark, where nothing may be wider than the screen."""
    page.evaluate(AXE.read_text())
    for scheme, width in [("dark", 375), ("light", 1280)]:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        faults = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        assert not [(own["id"], own["nodes"][0]["html"]) for own in faults if own["impact"] in ("serious", "critical")]
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.fixture
def taught(studio):
    tiny.write_folder(studio.root / "images", CLASSES)
    studio.learn()
    return studio


def test_from_an_empty_project_to_a_right_answer(studio, page, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", CLASSES)
    (photos / "red/broken.png").write_bytes(b"no image")
    expect(page.get_by_role("button", name="Learn").first).to_be_disabled()
    assert_accessible(page)
    page.get_by_label("Name of a new class").fill("<b>red")
    page.keyboard.press("Enter")
    choose(page, page.get_by_role("group", name="<b>red"), "Add photos", sorted((photos / "red").iterdir()))
    says(page, "Added 12 photos to <b>red")
    says(page, "broken.png")
    choose(page, page, "Choose a folder", photos / "blue")
    expect(page.get_by_role("group", name="blue")).to_contain_text("12 photos")
    with zipfile.ZipFile(tmp_path / "green.zip", "w") as archive:
        for path in (photos / "green").iterdir():
            archive.write(path, f"green/{path.name}")
    choose(page, page, "Choose photos or a zip", tmp_path / "green.zip")
    says(page, "Not learnt yet: 36 new photos")
    learn(page, "v1")
    choose(page, page, "Choose a photo", tiny.save_all(tmp_path / "new", tiny.images("red", 1, "test")))
    expect(page.locator(".verdict")).to_have_text("<b>red")
    expect(page.get_by_alt_text("Heat map")).to_be_visible()
    assert_accessible(page)

    press(page.get_by_role("group", name="blue"), "Camera")
    press(page, "Take a photo")
    eventually(lambda: len(studio.files("images/blue")) == 13)


def test_a_dropped_photo_arrives(studio, page, tmp_path):
    visit(page, "Inbox")
    says(page, "The inbox is empty")
    (path,) = tiny.save_all(tmp_path / "new", tiny.parts(1))
    drop = """(zone, bytes) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
        zone.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    page.locator(".drop").evaluate(drop, list(path.read_bytes()))
    says(page, "Added 1 photo")
    assert (studio.root / "inbox/dropped.png").read_bytes() == path.read_bytes()


def test_the_inbox_by_keyboard(taught, page):
    tiny.save_all(taught.root / "inbox/known", tiny.images("blue", 4, "test", noise=15))
    tiny.save_all(taught.root / "inbox/new", list(map(ImageOps.invert, tiny.images("blue 1", 10, noise=15))))
    visit(page, "Inbox")
    group = page.locator(".section.group")
    expect(group.locator(".card")).to_have_count(10)
    assert_accessible(page)
    while not page.evaluate("document.activeElement.matches('.group .picture')"):
        page.keyboard.press("Tab")
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text("unlike those that the model has learnt")
    assert_accessible(page)
    for key in ("Escape", "Control+a", "l"):
        page.keyboard.press(key)
    says(page, "Label 10 photos")
    page.keyboard.type("yellow\n")
    says(page, "Labelled 10 photos as yellow")
    expect(page.locator(".card")).to_have_count(4)
    for key, left in [("Delete", 3), ("Control+z", 4), ("1", 3)]:
        page.keyboard.press(key)
        expect(page.locator(".card")).to_have_count(left)
    for key in ("Control+a", "a"):
        page.keyboard.press(key)
    says(page, "The inbox is empty")
    assert [len(taught.files(f"images/{name}")) for name in ("blue", "yellow")] == [16, 10]
    learn(page, "v2")


def test_classes_and_the_bin(taught, page):
    images = taught.root / "images"
    (images / "red/0.png").rename(images / "blue/wrong.png")
    (images / "green/copy.png").write_bytes((images / "green/1.png").read_bytes())
    tiny.write_folder(images, ["rose"], 3)
    visit(page, "Classes")
    expect(page.get_by_role("group", name="rose")).to_contain_text("Needs more photos")
    assert_accessible(page)
    visit(page, "Needs attention")
    press(page, "Check the labels")
    expect(page.locator(".suspects .card", has_text="wrong.png")).to_contain_text("Looks like red")
    page.locator(".duplicates").get_by_label("Select copy.png").click()
    assert_accessible(page)
    press(page, "Discard")
    says(page, "Moved 1 photo to the bin")

    visit(page, "Classes")
    page.get_by_label("Search by name").fill("ros")
    expect(page.locator(".tile")).to_have_count(1)
    visit(page, "rose")
    press(page, "Merge")
    press(page.get_by_role("dialog"), "red")
    expect(page.locator(".card")).to_have_count(14)
    press(page, "Rename")
    page.get_by_label("New name").fill("warm")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("warm")
    press(page, "Retire")
    says(page, "Retired warm")
    press(page, "Undo")
    expect(page.get_by_role("group", name="warm")).to_contain_text("14 photos")

    visit(page, "Bin")
    press(page, "Select all")
    assert_accessible(page)
    press(page, "Restore")
    says(page, "The bin is empty")
    assert (images / "green/copy.png").exists()


def test_versions(taught, page, tmp_path):
    tiny.write_folder(taught.root / "checks", [*CLASSES, "grey"], 2, "test")
    tiny.write_folder(taught.root / "images", ["grey"])
    learn(page, "v2")
    visit(page, "Versions")
    first, second = (page.get_by_role("listitem", name=name) for name in ("v1", "v2"))
    expect(first).to_contain_text("6 of 8 checks right")
    expect(second).to_contain_text("8 of 8 checks right")
    expect(second).to_contain_text("Learnt 12 photos of grey")
    expect(page.locator(".comparison .card", has_text="v2: grey (right)")).to_have_count(2)
    assert_accessible(page)
    press(first, "Use this version")
    says(page, "v1 in use")
    press(page, "Undo")
    says(page, "v2 in use")
    press(second, "Take its photos back")
    says(page, "Version v3 is ready")
    assert Classifier.load(taught.root / "versions/v3").classes == CLASSES and len(taught.files("inbox")) == 12
    press(first, "Serve or publish")
    says(page, f"nhlora serve {taught.root}/versions/v1")
    page.keyboard.press("Escape")
    press(first, "Export")
    with page.expect_download(timeout=1000 * PATIENCE) as download:
        page.get_by_role("link", name="Download v1").click(timeout=1000 * PATIENCE)
    assert {"model.onnx", "handler.py"} <= set(zipfile.ZipFile(download.value.path()).namelist())


def test_two_tabs_do_not_erase_each_others_work(taught, page):
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto(f"{taught.url}/#/class?name=red")
        expect(tab.locator(".card")).to_have_count(12)
    stale = taught.api("photos", place="images", name="red")
    other.route("**/api/photos?*", lambda route: route.fulfill(json=stale))  # it has not heard of the change yet
    page.get_by_label("Select 0.png", exact=True).click()
    press(page, "Label…")
    press(page.get_by_role("dialog"), "blue")
    says(page, "Labelled 1 photo as blue")
    for name in ("0.png", "1.png"):
        other.get_by_label(f"Select {name}", exact=True).click()
    press(other, "Discard")
    says(other, "Moved 1 photo to the bin. 1 had changed")
    assert (len(taught.files("images/blue")), len(taught.files("bin"))) == (13, 1)
    press(page, "Undo")
    expect(page.locator(".card")).to_have_count(11)
    assert (len(taught.files("images/blue")), len(taught.files("bin"))) == (12, 1)


def test_cancelling_or_killing_a_round_leaves_the_last_version_in_use(taught, page):
    tiny.write_folder(taught.root / "images", ["grey"])
    taught.hold.touch()
    press(page, "Learn")
    says(page, "left in this step")
    assert_accessible(page)
    press(page, "Cancel")
    says(page, "Cancelled")
    press(page, "Learn")
    eventually(lambda: list(taught.root.glob(f".studio/work/{taught.api('state')['job']['id']}/adapter_config.json")))
    taught.kill()
    says(page, "The studio is not running")
    taught.hold.unlink()
    taught.start()
    page.goto(taught.address)
    says(page, "v1 in use")
    assert [path.name for path in (taught.root / "versions").iterdir()] == ["v1"]
    learn(page, "v2")


def test_good_samples_only(studio, page, tmp_path):
    page.get_by_label("Find defects").check()
    choose(page, page.get_by_role("group", name="good"), "Add photos", tiny.save_all(tmp_path / "good", tiny.parts(20)))
    learn(page, "v1")
    choose(page, page, "Choose a photo", tiny.save_all(tmp_path / "bad", tiny.parts(1, 1, "red")))
    expect(page.locator(".verdict")).to_have_text("Unknown defect")
    tiny.save_all(studio.root / "inbox", tiny.parts(2, 2, "red"))
    visit(page, "Inbox")
    press(page.locator(".section.unknown"), "Select all")
    press(page, "Label…")
    page.keyboard.type("stain\n")
    learn(page, "v2")
    assert Classifier.load(studio.root / "versions/v2").predict(tmp_path / "bad")[0].label == "stain"


def test_several_labels(studio, page, tmp_path):
    page.get_by_label("Several labels on a photo").check()
    says(page, "Add photos with each label")
    page.get_by_label("Name of a new label").fill("red")
    press(page, "Add label")
    says(page, "Added red")
    scenes = tiny.scenes(24)
    paths = tiny.save_all(studio.root / "inbox", [image for image, _ in scenes])
    visit(page, "Inbox")
    press(page, "Select all")
    press(page, "Label…")
    press(page, "No label applies")
    says(page, "The inbox is empty")
    page.goto(f"{studio.url}/#/classes")
    visit(page, "All photos")
    for name in ("red", "blue"):
        for path in [path for path, (_, labels) in zip(paths, scenes, strict=True) if name in labels]:
            page.get_by_label(f"Select {path.name}").click()
        press(page, "Label…")
        page.keyboard.type(f"{name}\n")
        if name == "blue":  # it is new
            press(page, "No, none of them")
        says(page, f"Added {name} to")
    learn(page, "v1")
    visit(page, "Start")
    both = next(image for image, labels in tiny.scenes(30, seed=1) if labels == ["red", "blue"])
    choose(page, page, "Choose a photo", tiny.save_all(tmp_path / "new", [both]))
    expect(page.locator(".verdict")).to_have_text(re.compile("^(red, blue|blue, red)$"))
