"""`nhlora review`, from its files to the next round."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.classifier import reviewing
from nhlora_hf.review.heat import heat_map
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

HOSTILE = '=1+1 <img src=x onerror="document.title=1">'


def sheet(folder):
    with (folder / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def labelled_photos(root, count=8):
    """With one wrong label, and one copy."""
    tiny.write_folder(root, ["red 0", "blue 1", "blue 2"], count, "probe")
    (root / "blue 1/0.png").rename(root / "red 0/wrong.png")
    shutil.copy(root / "blue 2/1.png", root / "blue 2/copy.png")
    return root


def inbox(root, count=8):
    root.mkdir()
    for name in ("red 0", "blue 1", "green 0"):
        for number, image in enumerate(tiny.images(name, count, "probe")):
            image.save(root / f"{name}-{number}.png")
    return root


def test_labelled_data_gives_errors_suspects_and_duplicates(cli, run, tmp_path):
    photos, folder = labelled_photos(tmp_path / "photos"), tmp_path / "review"
    status, out, _ = cli("review", run, photos, "--output_dir", folder)
    found, wrong = json.loads((folder / "review.json").read_bytes()), str(photos / "red 0/wrong.png")
    assert status == 0 and "review.html" in out and not found["already_learnt"]
    assert wrong in [entry["path"] for entry in found["errors"]]
    assert (found["suspects"][0]["path"], found["suspects"][0]["suggestion"]) == (wrong, "blue 1")
    assert [sorted(Path(path).name for path in each["paths"]) for each in found["duplicates"]] == [
        ["1.png", "copy.png"]
    ]
    assert {"file": wrong, "label": "red 0", "suggestion": "blue 1"} in sheet(folder) and len(sheet(folder)) == 25
    assert "red 0, taken for blue 1" in (folder / "review.html").read_text(encoding="utf-8")
    assert "never overwritten" in cli("review", run, photos, "--output_dir", folder).err


def test_a_group_is_named_by_a_script_and_learnt_though_its_images_came_in_a_zip(cli, run, tmp_path):
    photos, folder = inbox(tmp_path / "inbox"), tmp_path / "review"
    zipped = shutil.make_archive(tmp_path / "week", "zip", photos)
    status, out, _ = cli("review", run, zipped, "--output_dir", folder, "--max_images", 3)
    found, rows = json.loads((folder / "review.json").read_bytes()), sheet(folder)
    assert status == 0 and f"leaves out {found['not_shown']} " in out and found["not_shown"] >= 5
    assert (folder / "review.html").read_text(encoding="utf-8").count('<article class="card"') == 3
    assert {row["label"] for row in rows} == {""} and "no row has a label" in cli(
        "learn", folder / "labels.csv", "--dry_run", "--adapter", run
    ).err

    truth, group = {path.read_bytes(): path.stem[:-2] for path in photos.iterdir()}, found["groups"][0]
    assert Counter(truth[Path(path).read_bytes()] for path in group["paths"]).keys() == {"green 0"}
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"label": "green 0"} if row["suggestion"] == group["name"] else row for row in rows)
    classifier = Classifier.load(run)
    classifier.learn(tmp_path / "labels.csv", tmp_path / "next", effort="head")
    assert classifier.predict(tiny.images("green 0", 1, "test"))[0].label == "green 0"


@pytest.mark.parametrize("exists", [False, True])
def test_a_review_that_is_interrupted_while_it_copies_images_leaves_nothing(run, tmp_path, monkeypatch, exists):
    classifier, folder = Classifier.load(run), tmp_path / "out/review"
    zipped = shutil.make_archive(tmp_path / "week", "zip", inbox(tmp_path / "inbox", 2))
    (folder if exists else folder.parent).mkdir(parents=True)
    write_bytes = Path.write_bytes

    def interrupted(path, content):
        if path.name.startswith("000003"):
            raise KeyboardInterrupt
        return write_bytes(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "write_bytes", interrupted)
        classifier.review(zipped, folder, max_images=1)
    assert list(folder.parent.rglob("*")) == ([folder] if exists else [])
    classifier.review(zipped, folder, max_images=1)
    assert [Path(row["file"]).is_file() for row in sheet(folder)] == [True] * 6


def test_copies_of_a_wrongly_labelled_photo_are_named_by_review_and_by_learn(run, tmp_path):
    classifier, photos = Classifier.load(run), tmp_path / "photos"
    tiny.write_folder(photos, ["green 0", "green 1", "green 2"], 12, "probe")
    (stray,) = tiny.images("green 0", 1, "test")
    stray.save(photos / "green 1/stray.png")
    stray.save(photos / "green 1/stray (1).png")
    stray.save(photos / "green 1/stray.jpg", quality=98, subsampling=0)
    reviewed = classifier.review(photos, tmp_path / "review", max_images=1)
    for found in (reviewed, classifier.learn(photos, tmp_path / "next", effort="head", drop_suspects=True)):
        named = {Path(entry["path"]).name for entry in found["suspects"]}
        assert {"stray.jpg"} < named <= {"stray.png", "stray (1).png", "stray.jpg"}  # `learn` takes equal pixels once


def test_too_many_images_are_refused_before_any_is_decoded(run, tmp_path, monkeypatch):
    monkeypatch.setattr(reviewing, "MAX_IMAGES", 3)
    classifier, photos = Classifier.load(run), tmp_path / "photos"
    tiny.write_folder(photos, ["red 0", "blue 1"], 2)
    for path in photos.rglob("*.png"):
        path.write_bytes(b"damaged")
    for data in (photos, ([b"damaged"] * 4, ["red 0"] * 4)):
        with pytest.raises(NHLoraError, match="at most 3"):
            classifier.review(data, tmp_path / "review")


def test_names_stay_text_and_come_back_from_the_sheet_unchanged(run, tmp_path):
    classifier, names = Classifier.load(run), [HOSTILE, "-1", "</script>고양이"]
    images = [image for name in ("red 0", "blue 1", "green 0") for image in tiny.images(name, 3, "probe")]
    classifier.edit(rename={"red 0": names[2], "blue 1": HOSTILE})
    classifier.review((images, [name for name in names for _ in range(3)]), tmp_path / "review")
    page = (tmp_path / "review/review.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "&lt;img src=x" in page and page.count("</script>") == 2
    assert not any(cell.lstrip().startswith(("=", "-")) for row in sheet(tmp_path / "review") for cell in row.values())
    found = classifier.learn(tmp_path / "review/labels.csv", tmp_path / "next", dry_run=True)
    assert sorted(found["classes"]) == sorted(names)


def test_images_that_were_learnt_with_a_wrong_label_do_not_vouch_for_themselves(base, cli, tmp_path):
    classifier, photos = (
        Classifier.create(base, config=tiny.NHLoraConfig(**tiny.BY_LAYOUT)),
        labelled_photos(tmp_path / "photos"),
    )
    classifier.learn(photos, tmp_path / "v1", effort="head")
    out = cli("review", tmp_path / "v1", photos, "--output_dir", tmp_path / "review", "--max_images", 1).out
    found = json.loads((tmp_path / "review/review.json").read_bytes())
    assert found["already_learnt"] and Path(found["suspects"][0]["path"]).name == "wrong.png"
    for said in (out, (tmp_path / "review/review.html").read_text(encoding="utf-8")):
        assert "Learn the corrected sheet" in said and "--replace" not in said


def test_one_image_can_be_reviewed_and_bad_input_writes_nothing(base, run, tmp_path):
    classifier, images = Classifier.load(run), tiny.images("green 0", 1)
    assert len(classifier.review(iter(images), tmp_path / "one")["unlike"]) == 1
    with pytest.raises(NHLoraError, match="max_images"):
        classifier.review(images, tmp_path / "none", max_images=0)
    with pytest.raises(NHLoraError, match="no class"):
        Classifier.create(base).review(images, tmp_path / "none")
    assert [path.name for path in tmp_path.iterdir()] == ["one"]


def test_masking_the_hottest_patches_costs_more_than_masking_the_coolest(base, tmp_path):
    classifier, names, losses = Classifier.create(base), tiny.names("red"), []
    classifier.learn(tiny.dataset(names), tmp_path / "v1", effort="head")
    for pixels in tiny.pixels(names, 3):
        heat = heat_map(Adapter(classifier.model), pixels)
        places = heat.flatten().argsort().argsort().view(4, 4).repeat_interleave(4, 0).repeat_interleave(4, 1)
        plain = pixels.mean(dim=(1, 2), keepdim=True)
        batch = torch.stack([pixels, plain.where(places >= 12, pixels), plain.where(places < 4, pixels)])
        logits = classifier.model(pixel_values=batch).logits.detach()
        losses.append((logits[0] - logits[1:])[:, logits[0].argmax()])
    hottest, coolest = torch.stack(losses).mean(dim=0)
    assert hottest > max(coolest, 0)
    assert all(weight.grad is None for weight in classifier.model.parameters())
