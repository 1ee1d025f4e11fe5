"""A head that is written outside the package learns, reloads, is edited and exports."""

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from nhlora_hf import Classifier, NHLoraConfig, NHLoraError
from nhlora_hf.heads import Head, register_head
from tests.support import tiny


class CentredMeans(Head):
    reads_patches = False

    def __init__(self, settings, rows):
        super().__init__(settings, rows)
        self.register_buffer("centre", torch.zeros(settings.features))

    def fit(self, statistics, patch_gain):
        self.centre = statistics.means.mean(dim=0)
        self.weight = F.normalize(statistics.means - self.centre, dim=1)
        return torch.ones_like(statistics.counts)

    def cosines(self, features):
        return super().cosines(features - self.centre)


def test_an_outside_head_works_everywhere(base, tmp_path):
    with pytest.raises(NHLoraError, match="registered first"):
        NHLoraConfig(head="centred_means")
    register_head("centred_means", CentredMeans)
    classifier = Classifier.create(base, config=NHLoraConfig(head="centred_means", **tiny.OPTIONS))
    for number, classes in enumerate([["red 0", "blue 0"], ["green 0", "grey 0"]]):
        classifier.learn(tiny.dataset(classes, noise=5), tmp_path / f"v{number}", num_train_epochs=1)
    loaded = Classifier.load(tmp_path / "v1")
    assert isinstance(loaded.model.classifier.part, CentredMeans)
    assert torch.equal(tiny.logits(loaded.model), tiny.logits(classifier.model))
    loaded.edit(retire=["blue 0"])
    assert loaded.evaluate(tiny.dataset(loaded.classes, 5, "test", 5))["accuracy"] >= 0.9
    loaded.export(tmp_path / "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    (logits,) = session.run(["logits"], {"pixel_values": tiny.pixels().numpy()})
    np.testing.assert_allclose(logits, tiny.logits(loaded.model), atol=1e-3)
