"""One training step: its caches change nothing, and it never waits for the device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from nhlora_hf import Classifier, NHLoraError, begin_task, end_task
from tests.support import tiny

READS_VALUES = {"item", "tolist", "cpu", "numpy", "nonzero", "unique", "__bool__", "__float__", "__int__", "__index__"}


def later_task(run, **options):
    """It moves old classes, so it has a teacher. Without augmentation, the frozen blocks' output may be cached."""
    model = Classifier.load(run / "task-002").model
    model.peft_config["default"].augment = False
    lesson = begin_task(model, tiny.task(tiny.STREAM[2]), tiny.processor(), **options)
    return model, lesson, default_collate([lesson.dataset[index] for index in range(0, 48, 5)])


def test_cached_prefixes_and_teacher_outputs_equal_computing_them(run):
    outcomes = []
    for budget, key in [(1, "hidden"), (0, "pixel_values")]:
        model, lesson, batch = later_task(run, prefix_cache_gb=budget)
        assert key in batch
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        torch.manual_seed(0)
        for weight in weights.values():
            weight.data += 0.05 * torch.randn_like(weight)  # away from the teacher
        lesson.loss(model, batch).backward()
        losses = lesson.mean_losses()
        assert losses["loss_kd"] > 1e-4 and losses["loss_feature"] > 1e-4
        outcomes.append(losses | {name: weight.grad for name, weight in weights.items()})
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-3)


class HostReads(TorchFunctionMode):
    """The calls that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name in READS_VALUES or (name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool):
            self.calls.append(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("budget", [0, 1])
def test_a_step_reads_no_value_on_the_host(run, budget):
    model, lesson, batch = later_task(run, prefix_cache_gb=budget)
    optimizer = lesson.optimizer(kind=torch.optim.SGD)  # Adam reads its step count, which it keeps on the host
    with HostReads() as reads:
        loss = lesson.loss(model, batch)
        loss.backward()
        optimizer.step()
        loss.item()
    assert reads.calls == ["item"]


@pytest.mark.parametrize("budget", [0, 1])
def test_a_loader_that_outlives_its_task_holds_nothing(run, budget):
    _, lesson, _ = later_task(run, prefix_cache_gb=budget)
    dataset = lesson.dataset
    end_task(lesson)
    with pytest.raises(NHLoraError, match="images are gone"):
        dataset[0]
