"""MoCo's and SwAV's losses, against values worked by hand."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

from nhlora_hf import begin_task, end_task
from nhlora_hf.bench.representation import losses
from tests.support import tiny

X, Y = [1.0, 0.0], [0.0, 1.0]


def test_moco_sets_a_view_against_the_other_views_key_and_that_views_queue():
    projected, averaged = 3 * torch.tensor([[X, Y]]), torch.tensor([[[3.0, 4.0], X]], requires_grad=True)
    queue = torch.tensor([[Y, Y]])
    # The first view has cosine 1 to its key and 0 to the queue. The second has 0.8 and 1.
    expected = (math.log(1 + math.exp(-5)) + math.log(1 + math.exp(1))) / 2
    loss = losses.moco(projected, averaged, queue)
    assert loss.item() == pytest.approx(expected) and not loss.requires_grad


def test_mocos_queue_drops_its_oldest_keys():
    queue = torch.tensor([[X, X], [Y, Y]])
    losses.enqueue(queue, 2 * torch.tensor([[X, Y]]))
    assert queue.tolist() == [[X, Y], [X, X]]
    losses.enqueue(queue, torch.tensor([[Y, X]] * 3))
    assert queue.tolist() == [[Y, X]] * 2


def test_swav_shares_the_prototypes_out_equally():
    # Both images prefer the first prototype. Balanced, the odds ratio of 9 gives each three quarters of its own.
    gap = losses.SINKHORN_EPSILON * math.log(3)
    cosines = torch.tensor([[0.5 + gap, 0.0], [0.5, gap]])[:, None].expand(2, 2, 2)
    assert_close(losses.assignments(cosines)[:, 0], torch.tensor([[0.75, 0.25], [0.25, 0.75]]))


def test_swav_predicts_the_other_views_assignment():
    agreeing = torch.tensor([[X, X], [Y, Y]])
    crossed = torch.tensor([[X, Y], [Y, X]])
    assert losses.swav(agreeing).item() == pytest.approx(math.exp(-10), abs=1e-6)
    assert losses.swav(crossed).item() == pytest.approx(10, abs=1e-3)
    assert losses.swav_distillation(torch.zeros(2, 2, 2), crossed).item() == pytest.approx(math.log(2))
    assert losses.swav_distillation(crossed, torch.zeros(2, 2, 2)).item() == pytest.approx(5, abs=1e-3)


@pytest.mark.parametrize("name", ["cassle", "ssl_finetune"])
@pytest.mark.parametrize("base", ["moco", "swav"])
def test_every_weight_that_trains_gets_a_gradient_and_the_queue_moves(name, base):
    method = tiny.method(name, base_loss=base)
    for domain in ("red", "blue"):
        lesson = begin_task(method, tiny.task(tiny.names(domain, 2), 4, tested=0), tiny.processor())
        before = {key: value.clone() for key, value in lesson.step_state.items()}
        lesson.loss(method, default_collate([lesson.dataset[index] for index in range(3)])).backward()
        assert all(weight.grad is not None for weight in method.parameters() if weight.requires_grad)
        assert ("queue" in before) == (base == "moco")
        if base == "moco":
            assert torch.equal(lesson.step_state["queue"][3:], before["queue"][:5])
        distils = name == "cassle" and domain == "blue"
        assert set(lesson.mean_losses()) == {f"loss_{base}", *["loss_distillation"] * distils}
        end_task(lesson)
