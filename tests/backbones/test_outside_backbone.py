"""A family that the package does not know, added as docs/backbones.md shows."""

import pytest
import torch
from transformers import IJepaModel

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.backbones.families import BACKBONES, backbone_of
from tests.support import tiny
from tests.test_guides import blocks


@pytest.fixture
def ijepa(tmp_path):
    tiny.backbone(IJepaModel).save_pretrained(tmp_path / "ijepa")
    tiny.processor().save_pretrained(tmp_path / "ijepa")
    yield tmp_path / "ijepa"
    BACKBONES.pop("ijepa", None)


def test_a_registered_backbone_gives_transformers_features_learns_and_loads(ijepa, tmp_path):
    with pytest.raises(NHLoraError, match="register_backbone"):
        Classifier.create(ijepa)
    exec(blocks("docs/backbones.md", "python")[-1][1], {"__name__": "guide"})

    model = tiny.backbone(IJepaModel)
    backbone, expected = backbone_of(model), model(tiny.pixels()).last_hidden_state.mean(dim=1)
    torch.testing.assert_close(backbone.class_token(backbone.embed(tiny.pixels()), 0), expected)

    classifier = Classifier.create(ijepa)
    for number, classes in enumerate([["red 0", "blue 0"], ["green 0"]]):
        classifier.learn(tiny.dataset(classes), tmp_path / f"v{number}", **tiny.TRAINING)
    loaded = Classifier.load(tmp_path / "v1")
    assert torch.equal(tiny.logits(loaded.model), tiny.logits(classifier.model))
    assert loaded.evaluate(tiny.dataset(loaded.classes, split="test"))["accuracy"] > 0.9
