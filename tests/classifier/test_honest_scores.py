"""Neither training nor copies of an image flatter the scores and the held-back accuracy."""

import io
from statistics import fmean

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from nhlora_hf import Classifier, Task
from nhlora_hf.copies import copy_groups
from nhlora_hf.data.streams import hold_out
from tests.support import tiny


def noise(count, seed):
    pixels = np.random.default_rng(seed).integers(0, 255, (count, 16, 16, 3), np.uint8)
    return [Image.fromarray(image) for image in pixels]


def as_jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80)
    return Image.open(file)


@pytest.mark.parametrize(
    ("classes", "copies", "options"),
    [
        (2, 1, {"effort": "head"}),
        (4, 1, {"effort": "head"}),
        (2, 3, {"effort": "head"}),
        (2, 1, {"effort": "full", "num_train_epochs": 10, "hold_back": False}),
    ],
)
def test_classes_that_cannot_be_told_apart_get_equal_scores(base, tmp_path, classes, copies, options):
    classifier = Classifier.create(base)
    classifier.learn({str(seed): noise(30, seed) * copies for seed in range(classes)}, tmp_path, **options)
    assert fmean(answer.score for answer in classifier.predict(noise(60, 99))) < 1 / classes + 0.15


def test_a_round_of_guesses_does_not_dull_the_scores_of_later_classes(base, tmp_path):
    classifier = Classifier.create(base)
    classifier.learn({"good": noise(20, 0), "bad": noise(20, 1)}, tmp_path / "1", effort="head")
    classifier.learn(tiny.dataset(["red 0", "blue 0"], 20), tmp_path / "2", effort="head")
    assert fmean(answer.score for answer in classifier.predict(tiny.images("red 0", 10, "probe"))) > 0.85
    assert fmean(answer.score for answer in classifier.predict(noise(30, 99))) < 0.7


def test_copies_do_not_flatter_the_held_back_accuracy(base, tmp_path):
    def with_copies(images):  # exact ones would count once anyway
        return [Image.fromarray(np.asarray(image) ^ bits) for image in images for bits in (0, 1, 2)]

    data = {name: with_copies(noise(50, seed)) for seed, name in enumerate(["good", "bad"])}
    held = Classifier.create(base).learn(data, tmp_path, effort="head")["held_back"]
    assert held["images"] == 60 and held["accuracy"] < 0.8


@pytest.mark.parametrize("seed", range(3))
def test_edited_copies_stay_on_one_side_of_a_split(seed):
    originals = [image.resize((64, 64), Image.Resampling.BICUBIC) for image in noise(20, seed)]
    edits = [
        Image.Image.copy,
        as_jpeg,
        ImageOps.mirror,
        lambda image: image.rotate(90),
        lambda image: image.resize((40, 40)),
        lambda image: ImageEnhance.Brightness(image).enhance(0.8),
    ]
    images = [edit(image) for image in originals for edit in edits]
    source = {image.tobytes(): index // len(edits) for index, image in enumerate(images)}
    sides = hold_out(Task.from_dataset({"a": images}).train, 0.25, seed)
    kept, held = ({source[side.image(index).tobytes()] for index in range(len(side))} for side in sides)
    assert (len(kept), len(held)) == (15, 5)


def test_similar_images_of_a_fixed_camera_are_not_copies():
    generator = torch.Generator().manual_seed(0)
    features = 100 + 0.1 * torch.randn(30, 64, generator=generator)
    features[29] = features[3] + 0.001 * torch.randn(64, generator=generator)
    groups = copy_groups(features, torch.zeros(30, dtype=torch.long))
    assert len(groups) == 29 and [3, 29] in groups
