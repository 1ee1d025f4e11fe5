import json
import shutil

import pytest
import torch
from transformers import ViTForImageClassification

from nhlora_hf import Classifier, NHLoraError
from tests.support import tiny
from tests.support.processes import command, in_new_process, stored_tensors


def label(classifier, name):
    return classifier.predict(tiny.images(name, 1, "probe"))[0].label


def counts(classifier):
    return classifier.inspect()["images"]


def test_rounds_in_new_processes_without_the_old_images_equal_one_process(base, tmp_path):
    together = Classifier.create(base, config=tiny.NHLoraConfig(**tiny.BY_LAYOUT))
    start = ["--base_model", base, "--method_args.prefix_grid", 2]
    for number, classes in enumerate(tiny.STREAM):
        photos, apart = tiny.write_folder(tmp_path / "photos", classes), tmp_path / f"apart-{number}"
        assert in_new_process(command, "learn", photos, "--output_dir", apart, *start) == 0
        together.learn(photos, tmp_path / f"together-{number}")
        assert not tiny.differing(stored_tensors(apart), stored_tensors(tmp_path / f"together-{number}"))
        shutil.rmtree(photos)
        start = ["--adapter", apart]
    assert [label(Classifier.load(apart), name) for name in ("red 1", "blue 3", "red 6")] == [
        "red 1",
        "blue 3",
        "red 6",
    ]
    assert not list(tmp_path.glob(".*"))


def test_learn_reports_on_held_back_images_and_then_learns_them(cli, run, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", ["green 0", "red 0'"], 20)
    tiny.write_folder(photos, ["green 1"], 2)
    status, out, _ = cli("learn", photos, "--adapter", run, "--output_dir", tmp_path / "new")
    classifier = Classifier.load(tmp_path / "new")
    held = classifier.inspect()["tasks"][-1]["held_back"]["classes"]
    assert status == 0 and {name: entry["images"] for name, entry in held.items()} == {"green 0": 4, "red 0'": 4}
    assert held["green 0"]["recall"] == 1
    confusions = held["red 0'"]["confused_with"]
    assert f"red 0 ({confusions['red 0']})" in out
    assert "not checked, as no image was held back: green 1" in out and "trained 2 blocks for " in out
    assert "old classes were not tested (12)" in out
    assert "slot" not in out.replace(str(tmp_path), "").replace(str(run), "").replace("a query slot", "")
    assert [counts(classifier)[name] for name in ("green 0", "green 1", "red 0'")] == [20, 2, 20]


@pytest.mark.parametrize(("replace", "images"), [(False, 12 + 6), (True, 6)])
def test_a_name_that_returns_updates_or_replaces_its_class(run, tmp_path, replace, images):
    classifier = Classifier.load(run)
    before = classifier.inspect()["classes"]
    data = tiny.dataset(["red 9"], 6).remove_columns("label").add_column("label", ["blue 0"] * 6)
    classifier.learn(data, tmp_path / "new", replace=replace, force=replace, trust_labels=True)
    assert classifier.inspect()["classes"] == before
    assert counts(classifier)["blue 0"] == images
    assert label(classifier, "red 9" if replace else "blue 0") == "blue 0"
    assert not replace or label(classifier, "blue 0") != "blue 0"


def test_the_whole_image_is_kept_and_a_trained_head_is_announced(cli, tmp_path):
    tiny.backbone(ViTForImageClassification, num_labels=7).save_pretrained(tmp_path / "base")
    cropping = {"size": {"shortest_edge": 24}, "do_center_crop": True, "crop_size": {"height": 16, "width": 16}}
    fields = cropping | {"image_processor_type": "BitImageProcessor"}
    (tmp_path / "base/preprocessor_config.json").write_text(json.dumps(fields))
    photos = tiny.write_folder(tmp_path / "photos", tiny.names("red", 2), 3)
    outcome = cli("learn", photos, "--base_model", tmp_path / "base", "--output_dir", tmp_path / "new")
    assert "Its 7 classes are not carried over" in outcome.err
    wide = tiny.images("red 0", 1)[0].resize((160, 16))
    marked = wide.copy()
    marked.paste("white", (0, 0, 10, 16))
    pixels = Classifier.load(tmp_path / "new").processor([wide, marked], return_tensors="pt")["pixel_values"]
    assert pixels.shape == (2, 3, 16, 16) and not torch.equal(*pixels)


def test_a_failed_round_leaves_the_classifier_as_it_was_and_can_be_repeated(run, tmp_path):
    classifier, data = Classifier.load(run), tiny.dataset(tiny.names("green"))
    before = tiny.logits(classifier.model)
    with pytest.raises(NHLoraError, match="not finite"):
        classifier.learn(data, tmp_path / "new", learning_rate=1e30)
    assert torch.equal(tiny.logits(classifier.model), before) and not (tmp_path / "new").exists()
    assert classifier.learn(data, tmp_path / "new")["new_classes"] == 4


def test_an_adapter_is_never_overwritten(cli, adapter_copy, tmp_path):
    photos, before = tiny.write_folder(tmp_path / "photos", ["green 0"], 2), stored_tensors(adapter_copy)
    for words in (["learn", photos, "--adapter", adapter_copy], ["edit", adapter_copy, "--retire", "red 0"]):
        assert "never overwritten" in cli(*words, "--output_dir", adapter_copy).err
    assert not tiny.differing(stored_tensors(adapter_copy), before)
