import json
import shutil

import pytest
import torch
import yaml
from transformers import CLIPVisionModel, Dinov2Model, ViTModel

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.backbones import precision
from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.backbones.precision import chosen_precision, multiply_in_bfloat16
from nhlora_hf.classifier import learning
from tests.support import tiny
from tests.support.processes import ROOT, learnt_tensors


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
    assert {tensor.dtype for tensor in learnt_tensors(tmp_path / "run").values()} == {torch.float32}


@pytest.fixture
def units(monkeypatch):
    """Pretends that the CPU has these, and that tiny backbones gain from them."""

    def pretend(*names):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(names, True))
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)

    monkeypatch.setattr(precision, "MIN_WIDTH", 32)
    return pretend


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["avx2", "avx512_f"], "float32"),
        (["avx512_vnni"], "float32"),
        (["avx512_vnni", "avx512_bf16"], "bfloat16"),
    ],
)
def test_auto_takes_only_what_the_cpu_has_units_for(units, names, chosen):
    units(*names)
    cpu = torch.device("cpu")
    assert chosen_precision("auto", cpu, 384) == chosen
    assert chosen_precision("auto", cpu, 16) == chosen_precision("auto", torch.device("mps"), 384) == "float32"


def test_a_lower_precision_only_rounds_ignores_the_batch_and_can_be_undone(run):
    name = "bfloat16"
    classifier, pixels = Classifier.load(run), tiny.pixels()
    exact, weights = tiny.logits(classifier.model), dict(classifier.model.state_dict())
    rounded = tiny.logits(classifier.to("cpu", precision=name).model)
    assert classifier.precision == name and 1e-5 < (rounded - exact).norm() / exact.norm() < 0.15
    assert {tensor.dtype for tensor in tiny.tensors(classifier.model).values()} == {torch.float32}
    pixels[1:] *= 50
    with torch.no_grad():
        torch.testing.assert_close(classifier.model(pixel_values=pixels).logits[0], rounded[0], atol=1e-4, rtol=0)
    assert torch.equal(tiny.logits(classifier.to("cpu").model), exact)
    assert not tiny.differing(weights, classifier.model.state_dict())


def test_int8_keeps_small_channels_beside_a_huge_one_that_the_layer_ignores():
    """As in the first block of DINOv2. Scaled to the huge channel, all others would round to steps of 1.6."""
    backbone = backbone_of(tiny.backbone())
    layer = backbone.blocks[0].mlp.fc1.requires_grad_(False)
    layer.weight[:, 3], inputs = 0, torch.randn(2, 50, layer.in_features)
    inputs[..., 3] = 200
    exact = layer(inputs)
    with precision.Precision(backbone).using("int8"):
        assert (layer(inputs) - exact).norm() < 0.25 * exact.norm()


def test_learn_takes_bfloat16_where_it_can_and_then_predicts_in_float32(base, units, cli, tmp_path):
    units("avx512_bf16")
    photos, learnt = tiny.write_folder(tmp_path / "photos", tiny.names("red")), Classifier.create(base)
    learnt.learn(photos, tmp_path / "python", effort="full", max_steps=2, use_cpu=True)
    assert torch.equal(tiny.logits(learnt.model), tiny.logits(Classifier.load(tmp_path / "python").model))
    words = ["learn", photos, "--base_model", base, "--effort", "full", "--max_steps", 2, "--use_cpu", "--output_dir"]
    assert "precision: bfloat16" in cli(*words, tmp_path / "auto").out
    assert "precision: float32" in cli(*words, tmp_path / "exact", "--precision", "float32").out
    fast, exact = (tiny.logits(Classifier.load(tmp_path / name).model) for name in ("auto", "exact"))
    assert not torch.equal(fast, exact) and {t.dtype for t in learnt_tensors(tmp_path).values()} == {torch.float32}
    assert "unknown precision 'int8'" in cli(*words, tmp_path / "none", "--precision", "int8").err


def test_a_released_adapter_keeps_its_precision_and_preprocessing(units, cli, tmp_path, monkeypatch):
    units("avx512_bf16")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "released"))
    for old, new in [("rounds", "green 7"), ("green 7", "green 8")]:
        photos = tiny.write_folder(tmp_path / new, [new], 4)
        assert "precision: float32" in cli("learn", photos, "--adapter", old, "--output_dir", new).out
        assert not hasattr(Classifier.load(new).processor, "reduce_jpegs")


@pytest.mark.parametrize(("then", "now"), [([], ["avx512_bf16"]), (["avx512_bf16"], [])])
def test_a_round_resumes_in_the_precision_that_it_began_in(base, units, cli, tmp_path, monkeypatch, then, now):
    def fail(*_):
        raise NHLoraError("no room")

    photos = tiny.write_folder(tmp_path / "photos", tiny.names("red", 2), 4)
    words = ["learn", photos, "--base_model", base, "--output_dir", tmp_path / "v1", "--use_cpu", "--resume", "true"]
    units(*then)
    with monkeypatch.context() as broken:
        broken.setattr(learning, "atomic_move", fail)
        assert cli(*words).status == 1
    units(*now)
    resumed = cli(*words)
    assert resumed.status == 0 and f"precision: {'bfloat16' if then else 'float32'}" in resumed.out
