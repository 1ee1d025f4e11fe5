"""Scores and rejection that are fitted to images from where the classifier is used; and the choice of image size."""

import numpy as np
import pytest
import torch

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.classifier.calibrating import calibration_error
from tests.support import tiny

FIELD_NOISE = 70  # the training images have 25


def test_the_calibration_error_is_the_mean_gap_over_bins():
    scores = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.4, 0.6], [0.4, 0.6]])
    # At 0.9 half are right, and at 0.6 all are.
    assert calibration_error(scores, torch.tensor([0, 1, 1, 1])) == pytest.approx(0.4)


@pytest.mark.parametrize("count", [4, 9], ids=["by cosine", "by distance"])
def test_it_holds_on_other_images_of_the_same_place_and_changes_no_label(base, cli, tmp_path, count):
    names, classifier = tiny.names("red", count), Classifier.create(base)
    classifier.learn(tiny.dataset(names, 20), tmp_path / "v1", effort="head")
    test = tiny.dataset(names, 360 // count, "test", FIELD_NOISE)

    def measured():
        answers = classifier.predict(test, reject_rate=0.1)
        right = [answer.top[0][0] == label for answer, label in zip(answers, test["label"], strict=True)]
        gap = abs(np.mean([answer.score for answer in answers]) - np.mean(right))
        return right, np.mean([answer.label is None for answer in answers]), gap

    right, rejected, _ = measured()
    report = classifier.calibrate(tiny.dataset([*names, "blue 0"], 280 // count, "field", FIELD_NOISE), tmp_path / "v2")
    assert report["left_out"] == {"learnt": 0, "unknown": 280 // count}
    classifier = Classifier.load(tmp_path / "v2")
    now_right, now_rejected, now_gap = measured()
    assert now_right == right and rejected > 0.2 and 0.05 < now_rejected < 0.16 and now_gap < 0.05
    assert 0.02 < np.mean([answer.label is None for answer in classifier.predict(test, reject=True)]) < 0.11
    assert f"calibrated on {report['images']} images" in cli("inspect", tmp_path / "v2").out


def test_learnt_images_do_not_count(base, cli, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", tiny.names("red"))
    Classifier.create(base).learn(photos, tmp_path / "v1", effort="head")
    assert "has 0, beside 48 learnt" in cli("calibrate", tmp_path / "v1", photos, "--output_dir", tmp_path / "v2").err
    with pytest.raises(NHLoraError, match="learnt no class"):
        Classifier.create(base).calibrate(photos)


def stripes(fine):
    """Two classes of 32 px, whose stripes run across or down. Fine ones vanish at half the size."""
    chance, wave = np.random.default_rng(0), 60 * (-1) ** (np.arange(32) // (1 if fine else 4))
    window = np.outer(*[np.hanning(32)] * 2)[:, :, None]  # or the filter would leave a trace at the edge
    patterns = {"across": wave[:, None, None] * window, "down": wave[None, :, None] * window}
    noisy = {name: 128 + own + chance.normal(0, 12, (16, 32, 32, 3)) for name, own in patterns.items()}
    return {name: list(own.clip(0, 255).astype(np.uint8)) for name, own in noisy.items()}


@pytest.mark.parametrize(
    ("fine", "created", "learnt", "side"),
    [(True, {}, {}, 32), (False, {}, {}, 16), (True, {"image_size": 16}, {}, 16), (True, {}, {"effort": "head"}, 16)],
)
def test_a_first_round_takes_a_larger_size_only_if_the_usual_one_loses_the_evidence(
    base, tmp_path, caplog, fine, created, learnt, side
):
    classifier = Classifier.create(base, **created)
    classifier.learn(stripes(fine), tmp_path / "v1", max_steps=1, **learnt)
    assert Classifier.load(tmp_path / "v1").processor.size["height"] == classifier.processor.size["height"] == side
    assert ("learning at 32 px, since 16 px loses detail" in caplog.text) == (side == 32)
