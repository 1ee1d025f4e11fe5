"""The forward pass, against dense matrices built for one image at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import Dinov2ForImageClassification, Dinov2Model, ViTForImageClassification, ViTModel

from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

KINDS = [ViTModel, ViTForImageClassification, Dinov2Model, Dinov2ForImageClassification]
RANKS = {"1": [3, 0, 2, 5], "2": [1, 4]}


@torch.no_grad()
def crowded(base, method="nhlora", seed=0):
    """An adapter with several slots and random values everywhere."""
    classes = {"classes": ["a", "b", "c"], "class_ids": [0, 1, 2], "slot_ranks": RANKS, "router_temperature": 0.5}
    config = tiny.NHLoraConfig(**tiny.NHLoraConfig.preset(method).options() | tiny.PAPER_OPTIONS | classes)
    model = tiny.get_peft_model(copy.deepcopy(base), config).eval()
    torch.manual_seed(seed)
    for key, tensor in Adapter(model).tensors().items():
        tensor.uniform_(0.5, 1.5) if key.endswith(("variance", "gate", "gain")) else tensor.normal_(0, 0.2)
    return model


def reference_routing(routes, pooled):
    if routes.learnt:
        scores = [F.cosine_similarity(routes.query @ pooled, key, dim=0) for key in routes.keys]
    else:
        scores = [-((pooled - key) ** 2 / routes.variance).mean() for key in routes.keys]
    best = sorted(range(len(scores)), key=lambda slot: -scores[slot])[:2]
    return dict(zip(best, torch.stack([scores[slot] / 0.5 for slot in best]).softmax(0), strict=True))


@torch.no_grad()
def dense_states(base, model, image, masks):
    """Equation 39: W = W0 + g B A + the sum over the chosen slots of alpha B diag(m) A."""
    dense, adapter = copy.deepcopy(base).base_model, Adapter(model)
    for bank in adapter.banks:
        pooled = dense(image[None], output_hidden_states=True).hidden_states[bank.index][0].mean(0)
        block = dense.get_submodule(adapter.backbone.blocks_name)[bank.index]
        paths = ["attention.q_proj", "attention.v_proj", "mlp.fc1", "mlp.fc2"]
        for path, layer in zip(paths, bank.layers, strict=True):
            weight = block.get_submodule(path).weight
            weight += bank.routes.gate * layer.shared_B @ layer.shared_A
            for slot, alpha in reference_routing(bank.routes, pooled).items():
                mask = masks.get((bank.index, slot), torch.ones(bank.ranks[slot]))
                weight += alpha * layer.slot_B[slot] @ mask.diag() @ layer.slot_A[slot]
    return dense(image[None], output_hidden_states=True)


@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_a_dense_weight_matrix_for_each_image(kind, method):
    base, pixels = tiny.backbone(kind), tiny.pixels()
    model = crowded(base, method)
    adapter, mask = Adapter(model), torch.tensor([1.0, 0.0, 1.0, 0.0])
    adapter.banks[1].routes.live_masks = {1: mask}
    with torch.no_grad():
        states = model(pixel_values=pixels, output_hidden_states=True).hidden_states
        tokens = adapter.encode(adapter.frozen_blocks(pixels)).token
    for row, image in enumerate(pixels):
        expected = dense_states(base, model, image, {(2, 1): mask})
        for block in (2, 3):
            torch.testing.assert_close(states[block][row], expected.hidden_states[block][0], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(tokens[row], F.normalize(expected.last_hidden_state[0, 0], dim=0))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
@torch.no_grad()
def test_logits_do_not_depend_on_the_batch(method, seed):
    model, pixels = crowded(tiny.backbone(), method, seed), tiny.pixels()
    alone = torch.cat([model(pixel_values=image[None]).logits for image in pixels])
    shuffled = torch.randperm(len(pixels))
    for rows in (shuffled, torch.arange(2)):
        for labels in (None, rows % 3):
            batched = model(pixel_values=pixels[rows], labels=labels).logits
            torch.testing.assert_close(batched, alone[rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
def test_no_gradient_flows_between_images(method):
    pixels = tiny.pixels().requires_grad_()
    crowded(tiny.backbone(), method)(pixel_values=pixels).logits[3].sum().backward()
    assert pixels.grad.flatten(1).any(dim=1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_asking_for_hidden_states_changes_no_logit(kind):
    model = crowded(tiny.backbone(kind))
    full = model(pixel_values=tiny.pixels(), output_hidden_states=True)
    assert [state.shape[1] for state in full.hidden_states] == [17] * 4
    torch.testing.assert_close(full.logits, tiny.logits(model))


@pytest.mark.parametrize("kind", [ViTModel, Dinov2Model])
def test_gradient_checkpointing_gives_the_same_gradients(kind):
    gradients = []
    for checkpointing in (False, True):
        model = crowded(tiny.backbone(kind)).train()
        if checkpointing:
            model.activation_checkpointing_enable()
        logits = model(pixel_values=tiny.pixels()).logits
        tiny.logits(model)  # another batch in between must not leave its routing behind
        model.train()
        logits.square().sum().backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert all(gradient.any() for gradient in gradients[0].values())
    torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_new_head_rows_leave_old_logits_alone():
    model = crowded(tiny.backbone())
    before, head = tiny.logits(model), Adapter(model).head
    head.grow(torch.randn(2, head.weight.shape[1]))
    assert tiny.logits(model).shape[1] == 5
    torch.testing.assert_close(tiny.logits(model)[:, :3], before)
