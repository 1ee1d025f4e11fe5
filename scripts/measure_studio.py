"""Time the studio's screens on a large project, and a small round on real photos. It needs Chromium."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from speed.rounds import random_classifier
from speed.timing import seconds

from nhlora_hf import Classifier, NHLoraConfig
from nhlora_hf.data.sources import load_examples

# Each screen, and what is on it once it has opened.
SCREENS = {
    "start": ".tile",
    "inbox": ".card",
    "classes": ".tile",
    "class?name=007": ".card",
    "photos": ".card",
    "versions": ".versions li",
}


@contextmanager
def opened(root: Path, *words: object) -> Iterator[Page]:
    command = [sys.executable, "-m", "nhlora_hf", "studio", root, "--port", 0, "--no_browser", *words]
    with (
        subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process,
        sync_playwright() as own,
    ):
        try:
            assert process.stdout is not None
            page = own.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_default_timeout(1_200_000)
            page.goto(process.stdout.readline().split()[4])
            yield page
        finally:
            process.terminate()


def screens(page: Page, leaving_out: str = "") -> dict[str, float]:
    """The seconds from loading each screen afresh until its content shows."""

    def load(path: str) -> None:
        page.goto(f"{root}#/{path}")
        page.locator(SCREENS[path]).first.wait_for()

    root, found = page.url.partition("#")[0], {}
    for path in SCREENS.keys() - {leaving_out}:
        page.goto("about:blank")
        found[path] = seconds(lambda: load(path))  # noqa: B023
    return found


def learn(page: Page, version: str) -> None:
    page.get_by_role("button", name="Learn").first.click()
    page.get_by_text(f"Version {version} is ready").wait_for()


def large(scratch: Path) -> dict[str, Any]:
    """20,000 images of 200 classes and 500 in the inbox, on a tiny random backbone."""
    random_classifier(scratch, 32, 8, NHLoraConfig())
    chance, root = np.random.default_rng(0), scratch / "large"

    def add(folder: str, mean: np.ndarray, names: range) -> None:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for name in names:
            pixels = (mean + chance.normal(0, 20, mean.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((128, 128)).save(root / folder / f"{name}.jpg")

    means = chance.normal(128, 40, (200, 8, 8, 3))
    for number, mean in enumerate(means):
        add(f"images/{number:03}", mean, range(100))
    for number, mean in enumerate(means[:100]):
        add("inbox", mean, range(5 * number, 5 * number + 5))
    with opened(root, "--base_model", scratch / "base") as page:
        page.get_by_role("button", name="Learn").first.click()
        page.get_by_text("Looking at the photos").wait_for()
        found: dict[str, Any] = {"while_learning": screens(page, leaving_out="versions")}
        assert page.get_by_role("button", name="Cancel").is_visible(), "the round ended before the screens were timed"
        page.get_by_text("Version v1 is ready").wait_for()
        found["while_scoring"] = screens(page)
        page.goto(f"{page.url.partition('#')[0]}#/inbox")
        page.locator(".card").first.wait_for()
        page.locator(".section.waiting").wait_for(state="detached")
        found["idle"] = screens(page)
        add("images/000", means[0], range(100, 120))
        page.get_by_text("20 new photos").first.wait_for()
        return found | {"round_seconds": seconds(lambda: learn(page, "v2"))}


def small_round(scratch: Path, dataset: str) -> dict[str, Any]:
    """Three rounds of 20 photos after one of five photos per class, on the default backbone."""
    examples, root = load_examples(dataset, ["train"], None, None, False), scratch / "real"
    by_class = [[row for row, label in enumerate(examples.labels) if label == name] for name in examples.classes]

    def add(rows: list[int]) -> list[Path]:
        paths = [root / "images" / examples.labels[row] / f"{row}.jpg" for row in rows]
        for row, path in zip(rows, paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            examples.image(row).save(path, quality=92)
        return paths

    add([row for rows in by_class for row in rows[:5]])
    Classifier.create().learn(root / "images", root / "versions/v1", num_train_epochs=1)
    rounds = []
    with opened(root) as page:
        for number in range(4):
            paths = add([rows[5 + number] for rows in by_class[:20]])
            page.get_by_text("20 new photos").first.wait_for()
            rounds.append(seconds(lambda: learn(page, f"v{number + 2}")))  # noqa: B023
    classifier = Classifier.load(root / "versions/v5", backend="torch").to("cpu", precision="auto")
    classifier.predict(paths[:2])
    forward = seconds(lambda: classifier.predict(paths))
    name = classifier.classes[0]
    refit = seconds(lambda: classifier.edit(retire=[name]))  # which refits the head, and passes no image
    return {
        "first_round_seconds": rounds[0],
        "round_seconds": median(rounds[1:]),
        "forward_seconds": forward,
        "refit_seconds": refit,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="with at least 20 classes of nine images")
    dataset = parser.parse_args().dataset
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps({"large": large(Path(scratch)), "small_round": small_round(Path(scratch), dataset)}, indent=1))


if __name__ == "__main__":
    main()
