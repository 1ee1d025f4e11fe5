"""A base model is refused exactly when its features are not the ones that the adapter learnt on."""

import copy

import pytest
import torch
from peft import PeftModel
from transformers import ViTModel

from nhlora_hf import Classifier, NHLoraError
from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.backbones.signature import require_same_base, signature
from tests.backbones.test_families import FAMILIES, model_of
from tests.support import tiny

PIXELS = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def features(model):
    backbone = backbone_of(model)
    return backbone.stock_token(backbone.stock_forward(PIXELS))


def accepts(stored, model):
    try:
        require_same_base(stored, signature(backbone_of(model)), "one", "other")
    except NHLoraError:
        return False
    return True


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weight_that_moves_the_features_is_checked_though_it_keeps_its_signs(family):
    model = model_of(family)
    stored, before = signature(backbone_of(model)), features(model)
    for name, weight in model.named_parameters():
        weight *= 2
        unread = name.startswith("pooler.") or name.endswith("mask_token") or not weight.numel()
        assert accepts(stored, model) == unread, name
        assert not unread or torch.equal(features(model), before)
        weight /= 2


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("vit", {"num_attention_heads": 4}),
        ("clip", {"hidden_act": "relu"}),
        ("dinov2", {"layer_norm_eps": 0.1}),
        ("dinov3", {"rope_theta": 3.0}),
    ],
)
def test_a_setting_that_moves_the_features_is_named(family, setting):
    model = model_of(family)
    config = copy.deepcopy(model.config)
    config.update(setting)
    other = type(model)(config).eval()
    other.load_state_dict(model.state_dict())
    assert not torch.allclose(features(other), features(model), atol=1e-3)
    with pytest.raises(NHLoraError, match=next(iter(setting))):
        require_same_base(signature(backbone_of(model)), signature(backbone_of(other)), "one", "other")


def test_blocks_in_another_order_are_refused():
    model = model_of("vit")
    stored = signature(backbone_of(model))
    model.layers[0], model.layers[1] = model.layers[1], model.layers[0]
    assert not accepts(stored, model)


@pytest.mark.parametrize("trained", [torch.float32, torch.bfloat16, torch.float16])
def test_the_same_weights_pass_in_any_precision(trained):
    stored = signature(backbone_of(model_of("dinov2").to(trained)))
    for loaded in (torch.float32, torch.bfloat16, torch.float16):
        assert accepts(stored, model_of("dinov2").to(loaded))
    assert accepts(stored, model_of("dinov2").to(trained).float())


def test_loading_and_combining_refuse_other_position_embeddings(base, run, tmp_path):
    other = ViTModel.from_pretrained(base).requires_grad_(False)
    other.embeddings.position_embeddings *= 2
    other.save_pretrained(tmp_path / "other")
    tiny.processor().save_pretrained(tmp_path / "other")
    with pytest.raises(NHLoraError, match=r"wrong base model.*weights differ"):
        Classifier.load(run, base_model=str(tmp_path / "other"))
    with pytest.raises(NHLoraError, match="wrong base model"):
        PeftModel.from_pretrained(copy.deepcopy(other), run / "task-001")
    model = tiny.adapted(ViTModel.from_pretrained(tmp_path / "other"), **tiny.BY_LAYOUT)
    tiny.trainer(model, tmp_path / "side").train_task(tiny.task(["green 0", "grey 0"], 2, 0))
    with pytest.raises(NHLoraError, match="wrong base model"):
        Classifier.combine([run / "task-001", tmp_path / "side"], tmp_path / "both")
