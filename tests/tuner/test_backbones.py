"""Our own passes through a block against transformers', for each family."""

import pytest
import torch
from transformers import CLIPVisionModel, Dinov2Model, ViTModel

from nhlora_hf.backbones.base import Backbone
from tests.support import tiny


@pytest.fixture(params=[ViTModel, Dinov2Model, CLIPVisionModel])
def backbone(request):
    model = tiny.backbone(request.param).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)  # norms, biases and layer scales too
    return Backbone(model)


def test_the_class_token_is_the_stock_one(backbone):
    expected = backbone.stock_token(backbone.stock_forward(tiny.pixels()))
    torch.testing.assert_close(backbone.class_token(backbone.embed(tiny.pixels()), 0), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("first", [None, 1, 3])
def test_an_altered_block_equals_the_stock_block_with_those_weights(backbone, first):
    tokens, change = backbone.embed(tiny.pixels()), 0.1 * torch.randn(32, 32)

    def project(role, inputs, outputs):
        return outputs + inputs @ change.T if role == "v" else outputs

    altered = backbone.altered_block(1, tokens, project, first=first)
    backbone.blocks[1].get_submodule(backbone.projections(1, ["v"])[0]).weight += change
    torch.testing.assert_close(altered, backbone.through(tokens, 1, 2)[:, :first], atol=1e-4, rtol=0)
