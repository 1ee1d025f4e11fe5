"""Each fast path against the plain one, in logits and gradients."""

import pytest
import torch
from transformers import Dinov2Model, ViTModel

from nhlora_hf import Classifier
from nhlora_hf.tuner import layer
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny
from tests.tuner.test_layer import crowded


def logits_and_gradients(model, call=None, **options):
    """With every slot and router learning, and with a rank that is masked but owes its gate a gradient."""
    banks, mask = Adapter(model).banks, torch.tensor([1.0, 0.0, 1.0, 1.0, 0.0], requires_grad=True)
    banks[0].routes.live_masks = {3: mask}
    weights = {name: weight.requires_grad_() for name, weight in model.named_parameters() if "nhlora_" in name}
    logits = (model if call is None else call)(pixel_values=tiny.pixels(), **options).logits
    gradients = torch.autograd.grad(logits.square().sum(), [mask, *weights.values()], materialize_grads=True)
    assert gradients[0].all()
    return dict(zip(["logits", "mask", *weights], [logits, *gradients], strict=True))


def assert_same(fast, plain):
    for name, expected in plain.items():
        scale = float(expected.detach().norm())
        torch.testing.assert_close(fast[name], expected, atol=1e-4 * scale + 1e-9, rtol=0, msg=name)


def slot_by_slot(factors, inputs, mix, outputs):
    pairs = [(factors.shared_A, factors.shared_B), *zip(factors.slot_A, factors.slot_B, strict=True)]
    for (a, b), weights in zip(pairs, mix.coefficients.split([len(a) for a, _ in pairs], dim=1), strict=True):
        outputs = outputs + torch.einsum("or,br,ri,bti->bto", b, weights, a, inputs)
    return outputs


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
@pytest.mark.parametrize("cost", [0, 1e9], ids=["gathered", "two products"])
def test_either_product_equals_a_sum_over_slots(monkeypatch, cost, method, seed):
    model = crowded(tiny.backbone(), method, seed)
    for routes in [bank.routes for bank in Adapter(model).banks]:
        routes.keys[-1].data *= 0.1  # so that the masked slot has images
    monkeypatch.setattr(layer, "GATHER_COST", cost)
    fast = logits_and_gradients(model)
    assert torch.equal(tiny.logits(model), fast["logits"])  # without gradients it adds in place
    monkeypatch.setattr(layer.Factors, "forward", slot_by_slot)
    assert_same(fast, logits_and_gradients(model))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
def test_a_lone_image_reads_only_its_slots_and_gets_the_same_logits(monkeypatch, method, seed):
    model, pixels = crowded(tiny.backbone(), method, seed), tiny.pixels()
    with torch.no_grad():
        assert len(Adapter(model).banks[0].routes.mix(torch.randn(1, 17, 32)).slots) == 2
        alone = torch.cat([model(pixel_values=image).logits for image in pixels.split(1)])
    monkeypatch.setattr(layer.Factors, "forward", slot_by_slot)
    assert_same({"logits": alone}, {"logits": model(pixel_values=pixels).logits})


def test_a_full_bank_is_gathered_for_many_tokens_and_not_for_one():
    config = tiny.NHLoraConfig(**tiny.PAPER_OPTIONS, slot_ranks={"1": [6] * 8, "2": [6] * 2})
    banks = Adapter(tiny.get_peft_model(tiny.backbone(), config)).banks
    full, small = (bank.routes.mix(torch.randn(3, 17, 32)) for bank in banks)
    assert full.columns_to_gather(197).shape == (3, 2 + 6 + 6)
    assert full.columns_to_gather(1) is None and small.columns_to_gather(197) is None


@pytest.mark.parametrize("kind", [ViTModel, Dinov2Model])
def test_the_last_block_on_the_class_token_equals_the_whole_block(kind):
    base = tiny.backbone(kind)
    for name, weight in base.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a misplaced one
            weight.data.normal_(0, 0.2)
    model = crowded(base)
    assert_same(logits_and_gradients(model), logits_and_gradients(model, output_hidden_states=True))


@pytest.mark.parametrize(("kind", "method", "cost"), [(ViTModel, "nhlora", 0), (Dinov2Model, "nhlora_paper", 1e9)])
def test_compile_captures_one_graph(monkeypatch, kind, method, cost):
    monkeypatch.setattr(layer, "GATHER_COST", cost)
    torch.compiler.reset()
    model = crowded(tiny.backbone(kind), method)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(logits_and_gradients(model, compiled), logits_and_gradients(model))


def test_a_loaded_adapter_compiles_for_inference(run):
    torch.compiler.reset()
    model = Classifier.load(run / "task-003").model
    torch.testing.assert_close(tiny.logits(torch.compile(model, fullgraph=True, backend="eager")), tiny.logits(model))


@torch.no_grad()
def test_a_graph_of_a_lone_image_routes_other_images_too():
    torch.compiler.reset()
    model, pixels = crowded(tiny.backbone()), tiny.pixels()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    alone = torch.cat([compiled(pixel_values=image).logits for image in pixels.split(1)])
    assert_same({"logits": alone}, {"logits": model(pixel_values=pixels).logits})


@pytest.mark.parametrize("method", ["nhlora", "nhlora_paper"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_batch_in_parts_learns_what_a_whole_batch_does(tmp_path, monkeypatch, method, checkpointing):
    found = []
    for numbers in (10**9, 5 * 17 * 32):
        monkeypatch.setattr("nhlora_hf.tuner.forward.CHUNK_NUMBERS", numbers)
        model, options = tiny.adapted(method=method), {"activation_checkpointing": checkpointing, "optim": "sgd"}
        tiny.trainer(model, tmp_path / str(numbers), num_train_epochs=1, **options).train_stream(tiny.stream()[:2])
        found.append(tiny.logits(model))
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-3)
