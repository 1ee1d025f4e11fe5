"""The learning rate that each part gets."""

import pytest
from transformers import TrainerCallback

from nhlora_hf.bench.representation.base import VIEW_RATES
from nhlora_hf.learning.open_task import Rate
from tests.support import tiny

RATE = 1e-3


class Rates(TrainerCallback):
    def on_train_begin(self, *_, model, optimizer, **__):
        rates = {weight: group["lr"] / RATE for group in optimizer.param_groups for weight in group["params"]}
        self.by_name = {name: rates[weight] for name, weight in model.named_parameters() if weight in rates}

    def of(self, part):
        return {round(rate, 6) for name, rate in self.by_name.items() if part in name}


class Crash(TrainerCallback):
    def on_save(self, *_, **__):
        raise KeyboardInterrupt


def train(name, folder, callbacks=None, **arguments):
    model = tiny.method(name)
    trainer = tiny.trainer(model, folder, callbacks, learning_rate=RATE, **arguments)
    trainer.train_task(tiny.task(tiny.names("red", 2), count=8, tested=2))
    return model


@pytest.mark.parametrize(
    ("name", "documented"),
    [
        ("cassle+nhlora", {".shared_": 0.2, ".slot_": 1, "projector": 5}),
        ("cassle", {".lora_A": 1, ".lora_B": 1, "projector": 5}),
    ],
)
def test_each_part_trains_at_its_documented_rate(tmp_path, name, documented):
    train(name, tmp_path, [rates := Rates()])
    assert {part: rates.of(part) for part in documented} == {part: {rate} for part, rate in documented.items()}


def test_a_task_that_was_stopped_under_one_rate_for_all_of_nhlora_starts_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "nhlora_hf.bench.representation.base.VIEW_RATES",
            {"memory.": Rate(5.0), "lora_": Rate(1.0, True)} | VIEW_RATES,
        )
        train("cassle+nhlora", tmp_path / "stopped", [Crash()])
    assert list(tmp_path.glob("stopped/checkpoints/*/checkpoint-1"))
    resumed = train("cassle+nhlora", tmp_path / "stopped", resume=True)
    assert not tiny.differing(resumed.tensors(), train("cassle+nhlora", tmp_path / "whole").tensors())
