import json

import pytest
import torch
import yaml
from transformers import CLIPVisionModel, Dinov2Model, ViTModel

from nhlora_hf import Classifier
from nhlora_hf.backbones.precision import multiply_in_bfloat16
from nhlora_hf.backbones.registry import backbone_of
from tests.support import tiny
from tests.support.processes import stored_tensors


@pytest.mark.parametrize("kind", [ViTModel, Dinov2Model, CLIPVisionModel])
def test_tokens_stay_in_float32_and_move_only_by_rounding(kind):
    model = tiny.backbone(kind)
    backbone = backbone_of(model)
    tokens, fingerprint = backbone.embed(tiny.pixels()), backbone.fingerprint()
    exact = backbone.class_token(tokens, 0)
    multiply_in_bfloat16(model)
    rounded = backbone.class_token(tokens, 0)
    assert rounded.dtype == torch.float32 and 1e-4 < (rounded - exact).norm() / exact.norm() < 0.03
    assert backbone.fingerprint() == fingerprint


@pytest.mark.parametrize("method", ["nhlora", "lora"])
def test_a_run_records_it_and_its_adapter_loads_in_float32(method, config, cli, tmp_path):
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"method_args": {"r": 4}}))
    assert cli("train", config, "--method", method, "--bf16_base").status == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert results["config"]["bf16_base"] is True
    classifier = Classifier.load(tmp_path / "run")
    assert classifier.evaluate(tmp_path / "data")["accuracy"] == pytest.approx(results["final_accuracy"], abs=0.04)
    assert {tensor.dtype for tensor in stored_tensors(tmp_path / "run").values()} == {torch.float32}
