"""Our own passes through each family against transformers', on tiny models with random weights."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from nhlora_hf import NHLoraError
from nhlora_hf.backbones.families import BACKBONES, backbone_of
from tests.support import tiny

# The model's class, its options, and how many tokens come before the patches.
FAMILIES = {
    "vit": ("ViTModel", {}, 1),
    "deit": ("DeiTModel", {}, 2),
    "dinov2": ("Dinov2Model", {}, 1),
    "registers": ("Dinov2WithRegistersModel", {"num_register_tokens": 3}, 4),
    "dinov3": ("DINOv3ViTModel", {"num_register_tokens": 4}, 5),
    "dinov3 gated": ("DINOv3ViTModel", {"num_register_tokens": 0, "use_gated_mlp": True}, 1),
    "clip": ("CLIPVisionModel", {}, 1),
    "siglip": ("SiglipVisionModel", {}, 0),
}
TOLERANCE = {"atol": 1e-4, "rtol": 0}


def model_of(family):
    kind, options, _ = FAMILIES[family]
    model = tiny.backbone(getattr(transformers, kind), **options).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)  # norms, biases and layer scales too
    return model


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def test_every_shipped_family_is_tested():
    shipped = {kind for kind in BACKBONES.values() if kind.__module__.startswith("nhlora_hf")}
    assert {type(backbone_of(model_of(family))) for family in FAMILIES} == shipped


@pytest.mark.parametrize("side", [16, 20])
def test_features_and_patches_are_transformers_own(family, side):
    model, pixels = model_of(family), torch.randn(3, 3, side, side)
    options = {} if "dino" in model.config.model_type else {"interpolate_pos_encoding": True}
    stock, backbone = model(pixels, output_hidden_states=True, **options), backbone_of(model)
    expected = stock.last_hidden_state[:, 0] if family in ("vit", "deit") else stock.pooler_output
    tokens = backbone.embed(pixels)
    assert_close(backbone.class_token(tokens, 0), expected, **TOLERANCE)
    assert_close(backbone.pool(backbone.through(tokens, 0, 3)), expected, **TOLERANCE)
    assert_close(backbone.stock_token(backbone.stock_forward(pixels)), expected)
    patches = stock.hidden_states[2][:, FAMILIES[family][2] :].unflatten(1, (side // 4, side // 4))
    assert_close(backbone.patches(backbone.through(tokens, 0, 2), side), patches, **TOLERANCE)


@pytest.mark.parametrize("first", [None, 1, 7])
def test_an_altered_block_equals_the_stock_block_with_those_weights(family, first):
    backbone = backbone_of(model_of(family))
    tokens, change = backbone.embed(tiny.pixels()), 0.1 * torch.randn(32, 32)

    def project(role, inputs, outputs):
        return outputs if role == "k" else outputs + inputs @ change.T

    altered = backbone.altered_block(1, tokens, project, first=first)
    for path in backbone.projections(1, ["q", "v"]):
        backbone.blocks[1].get_submodule(path).weight += change
    assert_close(altered, backbone.through(tokens, 1, 2)[:, :first], **TOLERANCE)


def test_dinov3_turns_only_the_patches_behind_prompts_and_prefixes():
    model = model_of("dinov3")
    backbone, block = backbone_of(model), model.model.layer[0]
    # With nine more, the 16 patches could be taken for a grid of five by five.
    own, prompts = backbone.embed(tiny.pixels()), torch.randn(8, 9, 32)
    tokens = torch.cat([prompts, own], dim=1)
    expected = block(tokens, position_embeddings=model.rotary_emb(tiny.pixels()))
    assert_close(backbone.through(tokens, 0, 1, prompts=9), expected, **TOLERANCE)
    assert_close(backbone.altered_block(0, tokens, prompts=9), expected, **TOLERANCE)

    def prefixed(role, inputs, outputs):
        prefix = block.attention.get_submodule(f"{role}_proj")(block.norm1(prompts))
        return outputs if role == "q" else torch.cat([prefix, outputs], dim=1)

    assert_close(backbone.altered_block(0, own, prefixed), expected[:, 9:], **TOLERANCE)
    with pytest.raises(NHLoraError, match="`prompts`"):
        backbone.through(tokens[:, 1:], 0, 1)


def test_dinov3_keeps_its_positions_in_training_and_refuses_an_oblong_image():
    model = model_of("dinov3")
    expected, backbone = model(tiny.pixels()).pooler_output, backbone_of(model.train())
    assert not torch.allclose(model(tiny.pixels()).pooler_output, expected, atol=1e-3)
    assert_close(backbone.class_token(backbone.embed(tiny.pixels()), 0), expected, **TOLERANCE)
    with pytest.raises(NHLoraError, match="square"):
        backbone.embed(torch.zeros(1, 3, 8, 32))
