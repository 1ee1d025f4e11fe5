"""`retrain` adapts every block, and has NH-LoRA's head."""

import torch
from torch import nn

from nhlora_hf import get_method
from tests.support import tiny


def test_it_trains_the_linear_layers_of_every_block_on_all_tasks_at_once(tmp_path, caplog):
    bare = tiny.backbone()
    linear = sum(isinstance(layer, nn.Linear) for layer in bare.layers.modules())
    model = get_method("retrain")(bare, r=2)
    (task,) = tiny.trainer(model, tmp_path, max_steps=3).train_stream(tiny.stream())["tasks"]
    moved = [weight.any() for name, weight in model.named_parameters() if "lora_B" in name]
    assert len(moved) == linear - 1 == 17 and all(moved) and task["images"] == 144
    assert "not rehearsal-free" in caplog.text


def test_before_it_moves_it_scores_as_nhlora_does_untrained(tmp_path):
    everything = tiny.task(tiny.STREAM[0] + tiny.STREAM[1], noise=90)
    retrain = get_method("retrain")(tiny.backbone(num_hidden_layers=4), prefix_gain=1.0, covariance_views=0)
    nhlora = tiny.adapted(tiny.backbone(num_hidden_layers=4), prefix_gain=1.0)
    tiny.trainer(retrain, tmp_path / "a", max_steps=1, learning_rate=1e-12).train_task(everything)
    tiny.trainer(nhlora, tmp_path / "b", effort="head").train_task(everything)
    ours, theirs = (nn.functional.normalize(tiny.logits(model)) for model in (retrain, nhlora))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_its_head_gets_the_augmented_views_too(tmp_path):
    retrain = tiny.method("retrain")
    tiny.trainer(retrain, tmp_path, max_steps=1).train_task(tiny.task(tiny.STREAM[0]))
    assert retrain.calibrated.statistics.freedom == 48 - 4 + 2 * 48
