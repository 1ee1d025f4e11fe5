"""The project folder is the truth, nothing in it is lost, and only its owner's page gets in."""

import io
import random
import shutil
import zipfile
from collections import Counter

import numpy as np
import pytest

from nhlora_hf import Classifier
from nhlora_hf.learning.state import read_state
from nhlora_hf.studio import editing, project
from nhlora_hf.studio.project import Project
from nhlora_hf.tuner.adapter import Adapter
from tests.studio.conftest import eventually
from tests.support import tiny

CLASSES = ["blue", "green", "red"]


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def counts(folder):
    adapter = Adapter(Classifier.load(folder).model)
    classes, found = adapter.config.classes, Counter()
    for number, count in zip(
        adapter.config.row_classes or range(len(classes)), read_state(adapter).statistics.counts, strict=True
    ):
        found[classes[number]] += int(count)
    return found


def test_only_its_own_page_gets_in(studio):
    bearer = {"Authorization": f"Bearer {studio.token}"}
    cookie = {"Cookie": f"nhlora-studio-{studio.url.rpartition(':')[2]}={studio.token}"}
    for path in ("/", "/studio.js", "/api/state", "/openapi.json"):
        assert studio.send(path, headers={})[0] == studio.send(path, headers={"Authorization": "Bearer no"})[0] == 401
    assert studio.send("/api/state", headers=cookie)[0] == 200
    assert studio.send("/api/state", headers=bearer | {"Host": "shop.example"})[0] == 403
    for origin, status in [({}, 401), ({"Origin": "http://127.0.0.1:1"}, 403), ({"Origin": studio.url}, 200)]:
        assert studio.send("/api/classes/add", {"name": "a"}, cookie | origin)[0] == status
    too_long = bearer | {"Content-Length": str(10**9)}
    assert studio.send("/api/upload", b"", too_long, area="inbox", name="a.png")[0] == 413


def test_it_stays_inside_the_project(studio, tmp_path):
    outside = tiny.write_folder(tmp_path / "outside", ["red"], 1)
    (studio.root / "images/linked").symlink_to(outside / "red")
    (studio.root / "inbox/link.png").symlink_to(outside / "red/0.png")
    content = png(tiny.parts(1)[0])
    for name in ("../up", "a/b", ".hidden", " "):
        assert studio.send("/api/classes/add", {"name": name})[0] == 400
    assert studio.api("upload", content, area="images", name="a.png", label="linked")["added"] == 0
    assert studio.api("upload", content, area="inbox", name="../../escaped.png")["added"] == 1
    assert studio.api("state")["photos"] == {"images": 0, "inbox": 1, "checks": 0, "bin": 0}
    assert [path.name for path in outside.rglob("*.png")] == ["0.png"] and (studio.root / "inbox/escaped.png").exists()


def test_a_bad_file_is_named_and_the_rest_of_a_zip_goes_on(studio):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("shop/red/cut.png", png(tiny.parts(1)[0])[:60])
        for name in CLASSES:
            archive.writestr(f"shop/{name}/1.png", png(tiny.images(name, 1)[0]))
    outcome = studio.api("upload", file.getvalue(), area="images", name="shop.zip")
    assert studio.files("images") == [f"{name}/1.png" for name in CLASSES]
    assert [(own["name"], bool(own["reason"])) for own in outcome["refused"]] == [("shop/red/cut.png", True)]
    assert studio.api("upload", b"PK no zip", area="images", name="bad.zip")["refused"]
    studio.api("undo", {"edit": outcome["edit"]})
    assert not studio.files("images") and len(studio.files("bin")) == 3


def test_the_file_manager_the_command_line_and_the_studio_share_a_project(studio, cli, base):
    images = tiny.write_folder(studio.root / "images", CLASSES[:2])
    assert cli("learn", images, "--base_model", base, "--output_dir", studio.root / "versions/by-hand").status == 0
    eventually(lambda: (state := studio.api("state"))["in_use"] == "by-hand" and not any(state["changes"].values()))

    tiny.write_folder(images, ["red"])
    (images / "blue/0.png").rename(images / "green/was-blue.png")
    (images / "blue/1.png").rename(studio.root / "inbox/1.png")
    expected = {"new": 12, "relabelled": 1, "removed": 1, "classes": 0}
    eventually(lambda: studio.api("state")["changes"] == expected)
    second = studio.learn()
    assert counts(second) == {"blue": 10, "green": 13, "red": 12}

    (images / "red").rename(images / "crimson")
    third = studio.learn()
    assert counts(third) == {"blue": 10, "green": 13, "crimson": 12}
    again = cli("learn", images, "--adapter", third, "--output_dir", studio.root / "versions/again")
    assert again.status == 0 and counts(studio.root / "versions/again") == counts(third)


def test_renaming_merging_and_retiring_reach_the_model(studio):
    tiny.write_folder(studio.root / "images", [*CLASSES, "rose"])
    studio.learn()
    for action, name, to in [("rename", "blue", "navy"), ("rename", "rose", "red"), ("retire", "green", "")]:
        studio.api(f"classes/{action}", {"name": name, "to": to})
    assert counts(studio.learn()) == {"navy": 12, "red": 24}
    assert len(studio.files("images/red")) == 24 and len(studio.files("bin")) == 12
    assert not any(studio.api("state")["changes"].values())


def test_several_labels_are_kept_in_a_sheet_that_the_command_line_reads(studio, cli, base, tmp_path):
    studio.api("kind", {"kind": "multi_label"})
    scenes = tiny.scenes(30)
    tiny.save_all(studio.root / "inbox", [image for image, _ in scenes])
    for own, (_, labels) in zip(studio.ids("inbox", 30), scenes, strict=True):
        studio.api("photos/label", {"ids": [own], "labels": labels})
    assert (
        cli(
            "learn", studio.root / "labels.csv", "--multi_label", "--base_model", base, "--output_dir", tmp_path / "v"
        ).status
        == 0
    )
    photos = [image for image, _ in tiny.scenes(6, seed=1)]
    ours, theirs = (
        [dict(own.top) for own in Classifier.load(path).predict(photos, top_k=3)]
        for path in (studio.learn(), tmp_path / "v")
    )
    assert ours == [pytest.approx(own, abs=1e-3) for own in theirs]


def test_a_file_is_decoded_once_even_across_moves_and_restarts(tmp_path, monkeypatch):
    tiny.write_folder(tmp_path / "images", CLASSES, 2)
    first = Project(tmp_path)
    for photo in first.photos.values():
        first.decode(photo)
    shutil.move(tmp_path / "images/red", tmp_path / "checks/red")
    monkeypatch.setattr(project, "open_image", None)
    assert {own.digest for own in Project(tmp_path).photos.values()} == {own.digest for own in first.photos.values()}


@pytest.mark.parametrize("kind", ["single", "multi_label"])
@pytest.mark.parametrize("seed", range(4))
def test_any_edits_can_be_undone_and_none_loses_a_file(tmp_path, kind, seed):
    chance = random.Random(seed)
    tiny.write_folder(tmp_path / "images", CLASSES, 3)
    if kind == "multi_label":
        rows = [f"images/{name}/{number}.png,{name}" for name in CLASSES for number in range(3)]
        (tmp_path / "labels.csv").write_text("\n".join(["file,labels", *rows]))
    own, edits = Project(tmp_path), []

    def state(project):
        return {path: project.labels_of(photo) for path, photo in project.photos.items()}, project.classes

    before = state(own)
    for _ in range(12):
        photo, name = chance.choice(list(own.photos.values())), chance.choice([*CLASSES, "=new", "neu"])
        with editing.editing(own, "a change") as edit:
            step = chance.randrange(5)
            if photo.area == "bin":
                editing.restore(edit, photo)
            elif step == 0:
                edit.discard(photo.path)
            elif step == 1 and own.classes:
                editing.rename_class(edit, chance.choice(own.classes), name)
            elif step == 2 and own.classes:
                editing.retire_class(edit, chance.choice(own.classes))
            else:
                editing.place(edit, photo, chance.choice(["images", "checks"]), [editing.add_class(edit, name)])
        edits += [edit.id] if edit.id else []
        assert len(list(tmp_path.rglob("*.png"))) == 9 and state(Project(tmp_path)) == state(own)
    for number in reversed(edits):
        assert not editing.undo(own, number).skipped
    assert state(own) == state(Project(tmp_path)) == before


def test_a_users_own_sheet_is_read_by_bare_names_and_kept_before_it_is_rewritten(tmp_path):
    (tmp_path / "labels.csv").write_text(sheet := "file,bolt,nut\n000.png,1,0\n001.png,0,1\nlost.png,1,1\n")
    own = Project(tmp_path)
    tiny.save_all(tmp_path / "images", tiny.parts(3))
    own.refresh()
    for is_present in (False, True):
        with editing.editing(own, "a change") as edit:
            editing.mark(edit, own.photos["images/002.png"], "images", ["bolt"], is_present, ["bolt", "nut"])
    own = Project(tmp_path)
    assert list(map(own.labels_of, own.photos.values())) == [["bolt"], ["nut"], ["bolt", "nut"]]
    assert [path.read_text() for path in tmp_path.glob("bin/labels-*.csv")] == [sheet]


def test_a_drop_is_read_as_the_same_folders_are_in_the_project(studio):
    content = png(tiny.parts(1)[0])
    drops = [
        (["cat/front/1.png", "dog/front/1.png"], ["cat/1.png", "dog/1.png"]),
        (["all/train/owl/2.png", "all/test/fox/2.png", "all/loose.png"], ["fox/2.png", "owl/2.png"]),
        (["cat/day/3.png", "cat/night/4.png"], ["cat/3.png", "cat/4.png"]),
    ]
    for paths, expected in drops:
        before = studio.files("images")
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for path in paths:
                archive.writestr(path, content)
        studio.api("upload", file.getvalue(), area="images", name="drop.zip")
        assert [own for own in studio.files("images") if own not in before] == expected
    assert studio.files("inbox") == ["loose.png"]


def test_former_names_do_not_return_by_the_inbox_or_the_bin(studio):
    tiny.write_folder(studio.root / "images", CLASSES)
    studio.learn()
    studio.api("photos/discard", {"ids": studio.ids("images", 12, name="red")[:1]})
    studio.api("classes/rename", {"name": "red", "to": "Red"})
    studio.api("photos/restore", {"ids": studio.ids("bin", 1)})
    studio.api("classes/retire", {"name": "blue"})
    tiny.save_all(studio.root / "inbox", [tiny.images(name, 1, "test", noise=10)[0] for name in ("red", "blue")])

    def cards():
        found = [card for own in studio.api("photos", place="inbox")["sections"] for card in own["cards"]]
        return len(found) == 2 and all("top" in card for card in found) and found

    assert {name for card in eventually(cards) for name, _ in card["top"]} == {"Red", "green"}
    assert studio.api("photos/accept", {"ids": studio.ids("inbox", 2)})["skipped"] == 1
    assert counts(studio.learn()) == {"Red": 13, "green": 12}


def test_learning_afresh_keeps_the_backbone_and_the_size_and_cannot_be_taken_back(studio, base, tmp_path):
    other = shutil.copytree(base, tmp_path / "other-vit")
    images = tiny.write_folder(studio.root / "images", CLASSES)
    Classifier.create(str(other), image_size=24).learn(images, studio.root / "versions/v1")
    studio.api("learn", {"afresh": True})
    new = Classifier.load(studio.root / "versions" / studio.finish()["version"])
    assert (new.model.name_or_path, new.processor.size["height"]) == (str(other), 24)
    assert studio.send("/api/versions/take_back", {"name": "v2"})[0] == 400 and not studio.files("inbox")


def test_a_second_studio_on_the_folder_is_refused(studio, cli):
    outcome = cli("studio", studio.root, "--port", 0)
    assert outcome.status == 1 and "another studio" in outcome.err


def test_a_sixteen_bit_photo_is_not_shown_as_white(studio):
    from PIL import Image

    Image.fromarray((np.arange(256, dtype=np.uint16) * 16).reshape(16, 16)).save(studio.root / "inbox/deep.png")
    shown = Image.open(io.BytesIO(studio.send(f"/api/picture/{studio.ids('inbox', 1)[0]}")[1]))
    assert np.asarray(shown).mean() == pytest.approx(128, abs=5)
