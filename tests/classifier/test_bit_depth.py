"""Grey levels of 10 or 12 bits in 16-bit files."""

import json
from functools import partial

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import pipeline

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.data.decoding import require_bit_depth
from nhlora_hf.data.examples import Examples
from tests.support import tiny
from tests.support.processes import learnt_tensors, stored_tensors

CLASSES = tiny.names("grey", 3)


def levels(image, bits):
    return (np.asarray(image.convert("L")) * ((2**bits - 1) / 255)).round().astype(np.uint16 if bits > 8 else np.uint8)


def scans(root, bits, classes=CLASSES, count=4):
    for name in classes:
        (root / name).mkdir(parents=True)
        for number, image in enumerate(tiny.images(name, count)):
            Image.fromarray(levels(image, bits)).save(root / name / f"{number}.png")
    return root


def table(bits):
    images = [Image.fromarray(levels(image, bits)) for name in CLASSES for image in tiny.images(name, 4)]
    return datasets.Dataset.from_dict({"image": images, "label": sorted(CLASSES * 4)})


def depth(folder):
    return json.loads((folder / "preprocessor_config.json").read_text()).get("bit_depth")


def scores(classifier, images):
    return np.array([[score for _, score in sorted(p.top)] for p in classifier.predict(images, top_k=3)])


@pytest.fixture
def row_order(monkeypatch):
    """A round is sorted by its pixels, which would put each depth in another order."""
    monkeypatch.setattr(Examples, "canonical", Examples.readable)


@pytest.mark.usefixtures("row_order")
@pytest.mark.parametrize("bits", [10, 12])
def test_the_depth_is_found_said_and_stored_and_gives_the_scores_of_8_bits(base, tmp_path, caplog, bits):
    plain = Classifier.create(base)
    plain.learn(table(8), tmp_path / "plain")
    Classifier.create(base).learn(table(bits), tmp_path / "v1")
    assert f"read as {bits}-bit" in caplog.text and (depth(tmp_path / "v1"), depth(tmp_path / "plain")) == (bits, None)
    deep, probes = Classifier.load(tmp_path / "v1"), [tiny.images(name, 1, "probe")[0] for name in CLASSES]
    probes.append(probes[0].point(lambda level: level // 8))  # one dark image has no depth of its own
    expected = scores(plain, [image.convert("L") for image in probes])
    np.testing.assert_allclose([scores(deep, [levels(image, bits)])[0] for image in probes], expected, atol=1e-3)
    assert deep.evaluate(table(bits))["accuracy"] == 1


def test_images_that_do_not_fit_are_refused_until_a_round_has_learnt_such_images(base, tmp_path):
    classifier = Classifier.create(base)
    learn = partial(classifier.learn, effort="head")
    full, ten = scans(tmp_path / "16", 16, ["red 0"]), scans(tmp_path / "10", 10)
    probe = tiny.images("red 0", 1)[0]
    bright, dark, hot = levels(probe, 16), levels(probe, 8).astype(np.uint16), levels(probe, 12)
    hot[0, 0] = 65535
    learn(ten, tmp_path / "v1", bit_depth=12)
    with pytest.raises(NHLoraError, match=r"use 16 bits.*--bit_depth 12 to clip"):
        learn(full, tmp_path / "v2")
    with pytest.raises(NHLoraError, match=r"use 10 bits.*--bit_depth 12 to learn them as dark"):
        learn(scans(tmp_path / "dim", 10, ["red 0"]), tmp_path / "v2")
    with pytest.raises(NHLoraError, match="bit_depth 12, and keeps that"):
        learn(full, tmp_path / "v2", bit_depth=16)
    for image, problem in [(bright, "clipped"), (dark, "nearly black")]:
        with pytest.raises(NHLoraError, match=f"cannot read image 1 .* {problem} at this model's bit_depth of 12"):
            classifier.predict([hot, image])
    learn(full, tmp_path / "v2", bit_depth=12)
    assert len(Classifier.load(tmp_path / "v2").predict([bright, hot, 0 * dark])) == 3
    with pytest.raises(NHLoraError, match="nearly black"):
        classifier.predict([dark])


def test_a_class_from_a_camera_with_fewer_bits_is_not_learnt_as_black(base, tmp_path):
    data = scans(scans(tmp_path / "scans", 16), 12, ["red 0"])
    with pytest.raises(NHLoraError, match="images of red 0 would be nearly black"):
        Classifier.create(base).learn(data, tmp_path / "v1")


def test_the_first_round_that_meets_a_deep_image_stores_the_depth(cli, run, tmp_path):
    words = ["--adapter", run, "--effort", "head", "--output_dir"]
    twelve, sixteen = scans(tmp_path / "12", 12), scans(tmp_path / "16", 16)
    assert "read as 12-bit" in cli("learn", twelve, *words, tmp_path / "v12").err
    assert cli("learn", sixteen, *words, tmp_path / "v16").status == 0
    assert "between 8 and 16" in cli("learn", twelve, *words, tmp_path / "odd", "--bit_depth", 40).err
    assert (depth(tmp_path / "v12"), depth(tmp_path / "v16")) == (12, 16)
    assert not hasattr(Classifier.load(tmp_path / "v12").processor, "decoding")
    assert "clipped" in cli("evaluate", tmp_path / "v12", sixteen).err


def test_a_processor_of_the_users_own_needs_a_depth_for_images_that_would_be_dark():
    processor = tiny.processor()
    for bits in (8, 16):
        require_bit_depth(processor, Examples.of(table(bits)))
    with pytest.raises(NHLoraError, match="set `bit_depth = 12`"):
        require_bit_depth(processor, Examples.of(table(12)))
    processor.bit_depth = 12
    require_bit_depth(processor, Examples.of(table(12)))


def test_train_finds_the_depth_and_a_run_that_began_without_one_resumes(cli, config, tmp_path):
    data, folder = scans(tmp_path / "12", 12), tmp_path / "run"
    words = ["train", config, "--dataset", data, "--num_tasks", 1, "--class_order", "null", "--resume", "true"]
    assert "read as 12-bit" in cli(*words).err and depth(folder / "task-001") == 12
    assert cli(*words).status == 0
    results, before = json.loads((folder / "results.json").read_text()), stored_tensors(folder)
    for key in ("bit_depth", "decoding", "refuse_levels"):
        del results["config"]["preprocessing"][key]
    (folder / "results.json").write_text(json.dumps(results))
    assert cli(*words).status == 0 and not tiny.differing(stored_tensors(folder), before)


@pytest.mark.usefixtures("row_order")
def test_levels_up_to_255_in_32_bit_images_are_learnt_as_8_bit_ones(base, tmp_path, caplog):
    eight = table(8)
    wide = [Image.fromarray(np.asarray(image).astype(np.int32)) for image in eight["image"]]
    Classifier.create(base).learn(eight, tmp_path / "8")
    Classifier.create(base).learn({"image": wide, "label": list(eight["label"])}, tmp_path / "32")
    assert not tiny.differing(learnt_tensors(tmp_path / "8"), learnt_tensors(tmp_path / "32"))
    assert "bit" not in " ".join(caplog.messages) and depth(tmp_path / "32") is None


def test_pipeline_reads_16_bit_files_as_predict_does(run, tmp_path):
    image, classifier = tiny.images("red 0", 1, "probe")[0], Classifier.load(run)
    for bits in (8, 16):
        Image.fromarray(levels(image, bits)).save(tmp_path / f"{bits}.png")
    files = [str(tmp_path / "8.png"), str(tmp_path / "16.png")]
    eight, sixteen, white = (p.score for p in classifier.predict([*files, Image.new("L", image.size, 255)]))
    piped = [answers[0]["score"] for answers in pipeline("image-classification", str(run / "task-003"))(files)]
    assert sixteen == pytest.approx(eight, abs=1e-5) != white
    assert piped == pytest.approx([eight, sixteen], abs=1e-5)


@pytest.mark.parametrize("words", [["--augmentation", "crop_flip"], ["--method", "co2l"]], ids=lambda words: words[1])
def test_augmentations_and_replay_see_deep_images_as_8_bit_ones(cli, base, tmp_path, words):
    keys = tiny.TRAINING | {"base_model": base, "num_tasks": 1, "validation_fraction": 0.25, "max_steps": 1}
    (tmp_path / "keys.yaml").write_text(json.dumps(keys | {"layers_to_transform": [1, 2]}))
    for bits in (8, 16):  # files of these two depths are sorted alike
        data = scans(tmp_path / f"scans-{bits}", bits, count=8)
        outcome = cli("train", tmp_path / "keys.yaml", "--dataset", data, "--output_dir", tmp_path / str(bits), *words)
        assert outcome.status == 0, outcome.err
    eight = learnt_tensors(tmp_path / "8")
    assert eight and not tiny.differing(eight, learnt_tensors(tmp_path / "16"))
