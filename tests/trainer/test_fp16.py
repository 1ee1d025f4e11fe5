"""fp16 with a real loss scaler, which accelerate leaves out on the CPU."""

import pytest
import torch
from accelerate.utils import AutocastKwargs
from transformers import TrainerCallback

from tests.support import tiny


def scaled_trainer(model, folder, scale, callbacks=None, autocast=True, **arguments):
    trainer = tiny.trainer(model, folder, callbacks, fp16=True, **arguments)
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    trainer.accelerator.autocast_handler = AutocastKwargs(enabled=autocast)
    return trainer


def stream():
    return [tiny.task(tiny.names(domain, 2), count=8, tested=2) for domain in ("red", "blue")]


class Steps(TrainerCallback):
    """Notes of each step whether it moved a weight."""

    def __init__(self):
        self.moved = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.before = {name: weight.detach().clone() for name, weight in model.named_parameters()}

    def on_optimizer_step(self, *_, model, **__):
        self.moved.append(bool(tiny.differing(self.before, dict(model.named_parameters()))))


def test_nhlora_learns_in_half_precision(tmp_path):
    model, types = tiny.adapted(**tiny.BY_LAYOUT), set()
    model.get_base_model().layers[2].mlp.register_forward_hook(lambda _, __, output: types.add(output.dtype))
    results = scaled_trainer(model, tmp_path, 256.0).train_stream(tiny.stream())
    assert torch.float16 in types
    assert results["final_accuracy"] > 0.9
    assert {tensor.dtype for tensor in tiny.tensors(model).values()} == {torch.float32}


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
@pytest.mark.parametrize("name", ["nhlora", "si", "cl_lora", "cassle+nhlora"])
def test_training_goes_on_after_overflowed_steps(tmp_path, name, optim):
    options = {"projector_warmup": 0} if name in ("si", "cassle+nhlora") else {}  # heads alone train in float32
    model, steps = tiny.method(name, **options), Steps()
    trainer = scaled_trainer(model, tmp_path, 2.0**40, [steps], optim=optim, max_steps=3, warmup_steps=0)
    trainer.accelerator.scaler.set_backoff_factor(2.0**-36)
    assert trainer.train_stream(stream())["status"] == "finished"
    assert steps.moved == [False] + [True] * 5
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_an_overflowed_step_does_not_count_towards_the_heads_warm_up(tmp_path):
    class Recover(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.accelerator.scaler.update(16.0)

    # A head that trains alone does so in float32, where no finite scale overflows.
    model, steps = tiny.method("ssl_finetune", projector_warmup=1), Steps()
    trainer = scaled_trainer(model, tmp_path, float("inf"), [steps, Recover()], max_steps=2)
    trainer.train_stream(stream()[:1])
    assert steps.moved == [False, True]
    ups = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    assert ups and not any(weight.any() for weight in ups)


@pytest.mark.parametrize("name", ["si", "cl_lora"])
def test_the_scale_reaches_no_method_that_reads_gradients_or_takes_its_own_steps(tmp_path, name):
    plain, scaled = tiny.method(name), tiny.method(name)
    arguments = {"max_steps": 3, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    tiny.trainer(plain, tmp_path / "plain", **arguments).train_stream(stream())
    scaled_trainer(scaled, tmp_path / "scaled", 1024.0, autocast=False, **arguments).train_stream(stream())
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())
