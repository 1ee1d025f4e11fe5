"""The exported model, against `predict`."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from transformers import Dinov2Model, ViTImageProcessorPil

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.serving import export
from nhlora_hf.tuner import layer
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny
from tests.support.processes import ROOT, succeed
from tests.test_guides import blocks
from tests.tuner.test_layer import crowded

WITHOUT_TORCH = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'peft', 'nhlora_hf']))\n"


def test_the_guides_program_gives_predicts_answers_without_torch(run, cli, tmp_path):
    assert cli("export", run / "task-003", "--output_dir", tmp_path / "served", "--reject_rate", 0.5).status == 0
    files = sorted(map(str, tiny.write_folder(tmp_path / "photos", ["red 0", "blue 1"], 3, "test").rglob("*.png")))
    tiny.images("red 5", 1)[0].resize((50, 31)).save(tmp_path / "photo.jpg")
    files.append(str(tmp_path / "photo.jpg"))
    program = WITHOUT_TORCH + blocks("docs/serving.md", "python")[0][1] + "print(json.dumps(predict(sys.argv[1:])))"
    answers = json.loads(succeed(sys.executable, "-c", program, *files, cwd=tmp_path).splitlines()[-1])
    expected = Classifier.load(run / "task-003").predict(files)
    assert answers == [
        [item.label, pytest.approx(item.score, abs=1e-4), pytest.approx(item.novelty, abs=1e-3)] for item in expected
    ]
    session = onnxruntime.InferenceSession(tmp_path / "served/model.onnx")
    pixels = tiny.pixels(["red 0", "blue 1", "green 0"], 8).numpy()
    rejected, novelty = session.run(["rejected", "novelty"], {"pixel_values": pixels})
    assert session.get_modelmeta().custom_metadata_map["reject_rate"] == "0.5"
    assert rejected.tolist() == (novelty > 0.5).tolist() and 8 <= rejected.sum() < 24

    written = {path.name: path.read_bytes() for path in (tmp_path / "served").iterdir()}
    assert set(written) == {"model.onnx", "classes.json", "preprocessor_config.json"}
    assert not any(str(local).encode() in written["model.onnx"] for local in (ROOT, sys.prefix, tmp_path))
    again = cli("export", run / "task-002", "--output_dir", tmp_path / "served")
    assert again.status == 1 and "never overwritten" in again.err


@pytest.mark.parametrize(("method", "kind"), [("nhlora", Dinov2Model), ("nhlora_paper", tiny.ViTModel)])
def test_a_large_bank_at_another_image_size_exports_with_its_rejections(tmp_path, monkeypatch, method, kind):
    monkeypatch.setattr(layer, "GATHER_COST", 0)
    # Five patches a side: positions are interpolated, and the head's grid does not divide them.
    model, processor = crowded(tiny.backbone(kind), method), ViTImageProcessorPil(size={"height": 20, "width": 20})
    pixels = torch.randn(7, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected, head = model(pixel_values=pixels).logits, Adapter(model).head
        head.thresholds.fill_(expected.amax(dim=1).sort().values[2:4].mean() / head.scale)
    Classifier(model, processor).export(tmp_path / "served")
    session = onnxruntime.InferenceSession(tmp_path / "served/model.onnx")
    for batch in (1, 7):
        logits, rejected = session.run(["logits", "rejected"], {"pixel_values": pixels[:batch].numpy()})
        np.testing.assert_allclose(logits, expected[:batch], atol=1e-4)
    assert rejected.tolist() == head.rejects(expected).tolist() and rejected.sum() == 3


def test_what_cannot_be_exported_leaves_no_folder(base, run, tmp_path, monkeypatch):
    with pytest.raises(NHLoraError, match="no class"):
        Classifier.create(base).export(tmp_path / "served")
    monkeypatch.setattr(export, "MAX_BYTES", 1000)
    with pytest.raises(NHLoraError, match="limited to 1,000"):
        Classifier.load(run / "task-001").export(tmp_path / "served")
    assert not any(tmp_path.iterdir())
