"""The second week: a folder that grows, labels that change, and batches that are taken back."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError, push
from nhlora_hf.learning.index import ImageIndex
from nhlora_hf.learning.state import read_state
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny
from tests.support.processes import stored_tensors

CLASSES = ["red 0", "blue 0", "green 0"]
RED, BLUE, GREEN = CLASSES
HEAD = {"effort": "head", "hold_back": False}


def batch(name, count=12, draw="week 2"):
    return tiny.images(name, count, draw)


def counts(classifier):
    return classifier.inspect()["images"]


def directions(classifier):
    """The probes' logits in the order of the class names, at length 1, which leaves out the softmax scale."""
    order = sorted(range(len(classifier.classes)), key=classifier.classes.__getitem__)
    return torch.nn.functional.normalize(tiny.logits(classifier.model)[:, order], dim=1)


def assert_same(found, expected):
    assert counts(found) == counts(expected)
    torch.testing.assert_close(directions(found), directions(expected), atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def first_week(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("week")
    Classifier.create(base).learn(tiny.write_folder(folder / "photos", CLASSES), folder / "v1", effort="head")
    return folder


@pytest.fixture
def v1(first_week, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(first_week, tmp_path / "desk"))
    return Classifier.load("v1")


def test_a_grown_folder_adds_only_what_is_new_whatever_the_files_are_called(v1, cli):
    shutil.move(f"photos/{RED}/0.png", f"photos/{RED}/renamed.png")
    tiny.images(BLUE, 12)[0].save(f"photos/{BLUE}/the same pixels.bmp")
    for number, image in enumerate(batch(RED, 3)):
        image.save(f"photos/{RED}/new {number}.png")
    seen = []
    Adapter(v1.model).backbone.encoder.embeddings.register_forward_hook(lambda _, given, out: seen.append(len(out)))
    entry = v1.learn("photos", "v2")
    assert entry["sorted"] == {"new": 3, "known": 36, "relabelled": 0, "repeated": 1, "removed": 0}
    assert counts(v1) == {RED: 15, BLUE: 12, GREEN: 12} and sum(seen) == 3 + 1  # one shows the cache's size
    again = cli("learn", "photos", "--adapter", "v2", "--output_dir", "v3")
    assert "0 new, 39 known, 0 relabelled" in again.out and "the same as v2" in again.out
    assert not tiny.differing(*(stored_tensors(Path(name)) for name in ("v2", "v3")))


def test_a_corrected_label_stays_although_the_file_still_lies_in_the_old_folder(v1, base):
    moved = tiny.images(RED, 12)[:2]
    assert v1.learn({BLUE: moved}, "v2", **HEAD)["sorted"]["relabelled"] == 2
    direct = Classifier.create(base)
    direct.learn(
        {RED: tiny.images(RED, 12)[2:], BLUE: tiny.images(BLUE, 12) + moved, GREEN: tiny.images(GREEN, 12)},
        "direct",
        **HEAD,
    )
    assert_same(v1, direct)
    assert v1.learn("photos", "v3")["sorted"]["removed"] == 2 and counts(v1) == counts(direct)
    v1.learn("photos", "v4", force=True, **HEAD)
    assert_same(v1, Classifier.load("v1"))


@pytest.mark.parametrize("change", ["forget", "retire", "replace"])
def test_images_that_were_taken_out_stay_out_until_they_are_forced_in(v1, change):
    if change == "forget":
        v1.forget(f"photos/{GREEN}")
    elif change == "retire":
        v1.edit(retire=GREEN)
    else:
        v1.learn({GREEN: batch(GREEN)}, "v2", replace=True, **HEAD)
    before = counts(v1)
    assert v1.learn("photos", "v3")["sorted"]["removed"] == 12 and counts(v1) == before
    v1.learn("photos", "v4", force=True, **HEAD)
    assert counts(v1)[GREEN] == before.get(GREEN, 0) + 12


def test_a_correction_follows_its_class_through_a_rename(v1):
    v1.forget(f"photos/{RED}/0.png")
    v1.edit(rename={RED: "crimson"})
    entry = v1.learn("photos", "v2", rename={RED: "crimson"})
    assert (entry["sorted"]["known"], entry["sorted"]["removed"]) == (35, 1)


def test_a_forgotten_image_is_learnt_under_another_label(v1):
    v1.forget(images := tiny.images(RED, 12)[:3])
    v1.learn({BLUE: images}, "v2", **HEAD)
    assert counts(v1) == {RED: 9, BLUE: 15, GREEN: 12}


def test_a_class_whose_images_all_move_is_gone(v1):
    entry = v1.learn({"lime": tiny.images(GREEN, 12)}, "v2", **HEAD)
    assert counts(Classifier.load("v2")) == {RED: 12, BLUE: 12, "lime": 12} and entry["new_classes"] == 1


def test_a_mislabelled_batch_is_stopped_and_unlike_images_are_not(v1, cli):
    with pytest.raises(NHLoraError, match=f"12 of 12 new images checked in '{RED}' look like '{BLUE}'.*--trust_labels"):
        v1.learn({RED: batch(BLUE), GREEN: batch(GREEN)}, "v2")
    assert counts(v1) == dict.fromkeys(CLASSES, 12) and not list(Path().glob("*v2*"))
    assert v1.learn({RED: batch(RED) + batch(BLUE, 3), GREEN: batch("grey 9")}, "v2", **HEAD)["images"] == 27
    assert v1.learn({RED: batch(BLUE, draw="week 3")}, "v3", trust_labels=True, **HEAD)["images"] == 12


@pytest.mark.parametrize("by", ["images", "version", "both"])
def test_forgetting_a_batch_equals_never_having_learnt_it(v1, cli, by):
    bad, good = {RED: batch(BLUE), "stray": batch("grey 2")}, {"grey 1": batch("grey 1"), RED: batch(RED, 4)}
    v1.learn(bad, "v2", trust_labels=True, effort="head")
    v1.learn(good, "v3", **HEAD)
    clean, before = Classifier.load("v1"), stored_tensors(Path("v3"))
    clean.learn(good, "clean", **HEAD)
    Path("bad").mkdir()
    for number, image in enumerate(image for own in bad.values() for image in own):
        image.save(f"bad/{number}.png")
    words = {"images": ["bad"], "version": ["--version", "v2"], "both": ["bad", "--version", "v2"]}[by]
    outcome = cli("forget", "v3", *words, "--output_dir", "v4")
    assert "took out 24 images" in outcome.out and "are gone: stray" in outcome.out and not outcome.err
    assert_same(Classifier.load("v4"), clean)
    assert not tiny.differing(before, stored_tensors(Path("v3")))
    assert "forgot 12 images of" in cli("inspect", "v4").out


def test_forget_says_what_it_needs_and_changes_nothing_without_it(v1):
    v1.learn({"grey 1": batch("grey 1")}, "v2", **HEAD)
    v1.learn({RED: batch("grey 1")[:1]}, "v3", **HEAD)
    before = tiny.tensors(v1.model)
    shutil.copytree("v2", "far/away/v2")
    Classifier.load("v1").learn({RED: batch(RED)}, "sibling", **HEAD)
    refusals = [
        ({}, "give the images"),
        ({"data": batch(GREEN)}, "holds none of these 12"),
        ({"version": "v2"}, "corrected since.*Give its images"),
        ({"version": "v2", "data": batch("grey 1")[2:]}, "lacks 2 of the images"),
        ({"version": "sibling"}, "no earlier version"),
        ({"version": "v2", "parent": "v3"}, "not the version from which"),
        (
            {"data": [*batch("grey 1"), *(image for name in CLASSES for image in tiny.images(name, 12))]},
            "no image would",
        ),
    ]
    for arguments, message in refusals:
        with pytest.raises(NHLoraError, match=message):
            v1.forget(**arguments)
    assert not tiny.differing(before, tiny.tensors(v1.model))
    with pytest.raises(NHLoraError, match=r"was not found: task 1.*--parent"):
        Classifier.load("far/away/v2").forget(version="far/away/v2")
    v1.forget(batch("grey 1"), version="v2")
    assert_same(v1, Classifier.load("v1"))


def test_after_training_forget_names_what_stays_and_how_to_relearn(v1, cli):
    v1.learn({RED: batch(BLUE)}, "v2", trust_labels=True, **HEAD)
    v1.learn(tiny.dataset(tiny.names("red", 2, 1)), "v3", effort="full", max_steps=4, learning_rate=0.02)
    report = v1.forget(batch(BLUE), "v4")
    clean = Path("v1").resolve()
    assert (report["exact"], report["trained_tasks"]) == (False, [3]) and counts(v1)[RED] == 12
    assert report["relearn"] == [
        f"nhlora learn DATA_OF_TASK_3_WITHOUT_THESE_IMAGES --adapter {clean} --output_dir relearnt-1"
    ]
    assert torch.linalg.eigvalsh(read_state(Adapter(v1.model)).statistics.covariance()).min() > -1e-4
    outcome = cli("forget", "v3", "--version", "v3", "--output_dir", "v5")
    assert "training cannot be taken back: task 3" in outcome.err and "unlearn" not in outcome.err + outcome.out
    assert Classifier.load("v5").classes == Classifier.load("v1").classes


@pytest.mark.parametrize("by_version", [False, True])
def test_a_query_slot_goes_with_the_images_that_it_was_trained_on(base, tmp_path, by_version):
    classifier = Classifier.create(base, config=NHLoraConfig(**tiny.DEFAULT_OPTIONS))
    rounds = [tiny.dataset(tiny.names("red", 3, start), noise=60) for start in (0, 3)]
    for number, data in enumerate(rounds, 1):
        assert classifier.learn(data, tmp_path / f"v{number}", max_steps=1)["query_slot"]
    few = Classifier.load(tmp_path / "v2").forget(rounds[1].select(range(3)))
    assert (few["exact"], few["trained_tasks"]) == (False, [2])
    assert classifier.forget(**{"version": tmp_path / "v2"} if by_version else {"data": rounds[1]})["exact"]
    assert_same(classifier, Classifier.load(tmp_path / "v1"))


@pytest.mark.parametrize("seed", range(3))
def test_any_history_ends_as_learning_its_final_images_once(base, tmp_path, seed):
    chance, names = random.Random(seed), [*CLASSES, "grey 0"]
    pool = [(name, image) for name in names for image in batch(name, 10, "pool")]
    folders = (tmp_path / str(number) for number in range(100))
    config = NHLoraConfig(max_parts=1)

    def learn(classifier, labels):
        data = {name: [pool[i][1] for i in labels if labels[i] == name] for name in sorted(set(labels.values()))}
        classifier.learn(data, folder := next(folders), trust_labels=True, force=True, **HEAD)
        return folder

    def step(folder, held, free):
        """One change, to images of `free` only. Returns the new version and what it holds."""
        classifier, chosen = Classifier.load(folder), chance.sample(free, 6)
        own = [index for index in chosen if index in held]
        kind = chance.choice(["learn", "relabel", "forget"]) if own else "learn"
        if kind == "forget":
            classifier.forget([pool[index][1] for index in own], folder := next(folders))
            return folder, {index: name for index, name in held.items() if index not in own}
        labels = {i: chance.choice(names) for i in own} if kind == "relabel" else {i: pool[i][0] for i in chosen}
        return learn(classifier, labels), held | labels

    held = {index: pool[index][0] for index in chance.sample(range(40), 24)}
    folder = learn(Classifier.create(base, config=config), held)
    for _ in range(2):
        folder, held = step(folder, held, list(range(40)))
        # Two sides make one change alike, and then one each of their own.
        shuffled, state = chance.sample(range(40), 40), chance.getstate()
        sides = []
        for own in (shuffled[:14], shuffled[14:28]):
            start = Classifier.load(folder)
            start.edit(rename={start.classes[0]: "aside"})  # so that the sides are not the very same adapter
            start.edit(rename={"aside": Classifier.load(folder).classes[0]})
            start.save(aside := next(folders))
            chance.setstate(state)
            side = step(aside if sides else folder, held, shuffled[28:])
            chance.seed(f"{seed} {own}")
            sides.append(step(*side, own))
        (left, ours), (right, theirs) = sides
        held = {i: name for i, name in ours.items() if i not in shuffled[14:28]}
        held |= {i: name for i, name in theirs.items() if i in shuffled[14:28]}
        Classifier.combine([left, right], folder := next(folders), images=[image for _, image in pool])

    found, once = Classifier.load(folder), Classifier.load(learn(Classifier.create(base, config=config), held))
    assert_same(found, once)
    # Only the softmax scale depends on the history, and the same calibration makes that equal too.
    for classifier in (found, once):
        classifier.calibrate({name: batch(name, 14, "field") for name in once.classes})
    scores = ([answer.score for answer in own.predict(batch(RED, 3) + batch("grey 3", 3))] for own in (found, once))
    assert next(scores) == pytest.approx(next(scores), abs=0.02)
    assert found.learn({pool[i][0]: [pool[i][1]] for i in held if held[i] == pool[i][0]}, next(folders))["images"] == 0


def test_combine_needs_the_images_that_both_sides_learnt_and_refuses_contradictions(v1):
    shared = batch(RED, 6)
    for name, data in {"a": {RED: shared}, "b": {RED: shared, GREEN: batch(GREEN)}, "c": {BLUE: shared}}.items():
        Classifier.load("v1").learn(data, name, trust_labels=True, **HEAD)
    with pytest.raises(NHLoraError, match=r"the same 6 images.*--images$"):
        Classifier.combine(["a", "b"], "both", force=True)
    with pytest.raises(NHLoraError, match="it lacks 2 of them"):
        Classifier.combine(["a", "b"], "both", images=shared[2:])
    with pytest.raises(NHLoraError, match="6 images under different classes"):
        Classifier.combine(["a", "c"], "both", images=shared)
    assert_same(Classifier.combine(["a", "b"], "both", images=shared), Classifier.load("b"))


@pytest.mark.parametrize("halves", [(slice(6), slice(6, 12)), (slice(12), slice(12))], ids=["half each", "all twice"])
def test_two_sides_that_empty_a_class_between_them_leave_nothing_of_it(v1, halves):
    images, expected = tiny.images(GREEN, 12), Classifier.load("v1")
    expected.forget(images)
    for side, half in zip((RED, BLUE), halves, strict=True):
        classifier = Classifier.load("v1")
        classifier.learn({side: batch(side)}, f"{side} more", **HEAD)
        classifier.forget(images[half], side)
        expected.learn({side: batch(side)}, f"{side} expected", **HEAD)
    assert_same(Classifier.combine([RED, BLUE], "both", images=images), expected)


def test_a_correction_wins_over_its_rehearsed_copy(v1):
    assert v1.learn({BLUE: tiny.images(RED, 12)[:1]}, "v2", rehearse="photos")["sorted"]["relabelled"] == 1


def test_forget_knows_of_training_under_an_earlier_label_and_names_what_it_does_not_hold(v1, caplog):
    v1.learn(tiny.dataset(["grey 1", "grey 2"]), "v2", effort="full", max_steps=1)
    v1.learn({RED: tiny.images("grey 1", 12)[:2]}, "v3", **HEAD)
    assert v1.forget([*tiny.images("grey 1", 12)[:2], *batch(RED, 1)])["trained_tasks"] == [2]
    assert "does not hold 1 of these images" in caplog.text


def test_a_public_push_refuses_a_correction_that_leads_back_near_an_earlier_tag(v1, hub):
    v1.learn({RED: batch(RED, 10)}, "v2", **HEAD)
    v1.forget(batch(RED, 10)[:9], "v3")
    for version in ("v1", "v2"):
        push(version, "user/public", private=False)
    with pytest.raises(NHLoraError, match="task-001 would reveal"):
        push("v3", "user/public", private=False)


def test_evaluate_names_learnt_images_and_a_gate_fails_on_them(v1, cli):
    tiny.write_folder(Path("checks"), CLASSES, 3, "test")
    assert cli("evaluate", "v1", "checks", "--against", "v1").status == 0
    tiny.images(RED, 12)[0].save(f"checks/{RED}/leaked.bmp")
    plain = cli("evaluate", "v1", "checks")
    assert plain.status == 0 and "1 of these images were learnt" in plain.err and "leaked.bmp" in plain.err
    for gate in (["--against", "v1"], ["--min_recall", "0"]):
        outcome = cli("evaluate", "v1", "checks", "--json", *gate)
        assert outcome.status == 3 and [Path(own).name for own in json.loads(outcome.out)["learnt"]] == ["leaked.bmp"]


def test_review_finds_a_wrong_label_in_a_top_up_and_its_sheet_corrects_it(v1):
    tiny.write_folder(Path("week2"), CLASSES, 8, "week 2")
    shutil.move(f"week2/{BLUE}/7.png", f"week2/{RED}/wrong.png")
    v1.learn("week2", "v2", **HEAD)
    found = v1.review("week2", "review")
    assert found["already_learnt"] and [Path(own["path"]).name for own in found["suspects"]] == ["wrong.png"]
    sheet = Path("review/labels.csv")
    sheet.write_text(sheet.read_text().replace(f"wrong.png,{RED}", f"wrong.png,{BLUE}"))
    assert v1.learn(sheet, "v3")["sorted"]["relabelled"] == 1 and counts(v1) == dict.fromkeys(CLASSES, 20)


def test_diff_shows_classes_counts_tasks_and_changed_answers(v1, cli):
    v1.learn({"grey 1": batch("grey 1"), BLUE: tiny.images(RED, 12)[:1]}, "v2", **HEAD)
    v1.edit(rename={RED: "crimson"}, retire=GREEN)
    v1.save("v3")
    tiny.write_folder(Path("checks"), [RED, "grey 1"], 2, "test")
    report = json.loads(cli("diff", "v1", "v3", "checks", "--json").out)
    assert [report[f"{kind}_classes"] for kind in ("added", "removed", "renamed")] == [
        ["grey 1"],
        [GREEN],
        {RED: "crimson"},
    ]
    assert report["counts"] == {"crimson": [12, 11], BLUE: [12, 13], GREEN: [12, 0], "grey 1": [0, 12]}
    assert report["images"] == {"added": 12, "removed": 12, "relabelled": 1}
    assert [task["task"] for task in report["tasks_only_in_second"]] == [2, 3] and not report["tasks_only_in_first"]
    assert report["compared"] == 4 and [own["second"] for own in report["changed_answers"]] == ["grey 1"] * 2
    said = cli("diff", "v3", "v1", "checks").out
    assert f"renamed: crimson to {RED}" in said and "only in v3: task 2" in said and "2 of 4 images get another" in said


def test_a_public_push_refuses_corrections_that_leave_the_counts_as_they_were(v1, hub):
    push("v1", "user/public", private=False)
    v1.learn({BLUE: tiny.images(RED, 12)[:2], RED: tiny.images(BLUE, 12)[:2], GREEN: batch(GREEN)}, "v2", **HEAD)
    assert counts(v1) == {RED: 12, BLUE: 12, GREEN: 24}
    with pytest.raises(NHLoraError, match="corrections leave a class under 5 images apart"):
        push("v2", "user/public", private=False)
    v1.forget([*tiny.images(RED, 12)[2:8], *tiny.images(BLUE, 12)[2:8]], "v3")
    assert push("v3", "user/public", private=False) == ["task-003"]
    assert Classifier.load("user/public").evaluate("photos")["learnt"] == []  # the digests stay with the state


def test_the_index_is_small_and_a_damaged_one_is_named(v1):
    state = load_file("v1/continual_state.safetensors")
    assert sum(own.nbytes for key, own in state.items() if key.startswith("index.")) == 27 * 36
    saved = Adapter(v1.model).state.tensors
    saved["index.rows"] = saved["index.rows"] + 3
    with pytest.raises(NHLoraError, match="damaged at its index"):
        v1.learn("photos", "v2")


def test_the_index_finds_what_a_dict_finds():
    torch.manual_seed(0)
    index, digests = ImageIndex.empty(), torch.randint(-50, 50, (80,))
    index.add(digests, torch.zeros(80, dtype=torch.int32), torch.zeros(80), task=0, slots=torch.zeros(0, 80))
    index.mark_gone(torch.arange(0, 80, 3), task=1)
    latest = {int(digest): entry for entry, digest in enumerate(digests) if entry % 3}
    assert index.find(torch.arange(-60, 60)).tolist() == [latest.get(digest, -1) for digest in range(-60, 60)]
