"""Started by test_ddp.py in each process: three tasks, then a record of what this process ended with."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from nhlora_hf import Task
from nhlora_hf.bench.representation import losses
from nhlora_hf.distributed import sum_over_processes, world_size
from nhlora_hf.learning.losses import gather
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

VARIANTS = {
    "plain": ("nhlora", {}),
    "checkpointing": ("nhlora", {"gradient_checkpointing": True}),
    "accumulation": ("nhlora", {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}),
    "uncached": ("nhlora", {"prefix_cache_gb": 0}),
    "on_disk": ("nhlora", {"prefix_cache_gb": 1e-9}),
    "paper": ("nhlora_paper", {}),
}

BASELINES = ("ranpac", "l2p", "coda_prompt", "cl_lora", "lora", "ewc", "lwf")
WITHOUT_CHANCE = {"ranpac": {"adapter_dropout": 0.0}}  # each process would drop other units
# These draw their own views or kept images in each process, so they can only agree with each other.
TWO_VIEWS = {"co2l": {}, "lump+nhlora": {}, "cassle": {"base_loss": "byol"}, "der": {}, "si": {}}
TWO_VIEWS |= {"derpp": {}, "ssl_finetune": {"base_loss": "moco"}}


def stream():
    """The second task opens a slot that the third never selects. Each test set has 21 images."""
    return [tiny.task(classes[:3], 16, tested=7) for classes in tiny.STREAM]


def with_query_slots(folder):
    """Two tasks under the default planner, whose adapters stay at zero. The second relabels an image of the first."""
    model = tiny.adapted(train_tasks="auto")
    first, second = (
        {name: tiny.images(name, 16, noise=60) for name in tiny.names("red", 3, start)} for start in (0, 3)
    )
    second["red 3"].append(first["red 0"][0])
    tasks = [Task.from_dataset(data) for data in (first, second)]
    tiny.trainer(model, folder, max_steps=1, learning_rate=1e-9).train_stream(tasks)
    return tiny.tensors(model) | Adapter(model).state.tensors


def gathered_gradient(rows):
    """Of a loss on all processes' rows, as DDP would average it."""
    torch.manual_seed(0)
    weight = torch.randn(5, 4, requires_grad=True)
    views = gather(torch.randn(6, 2, 5)[rows] @ weight)
    (losses.simclr(views) + losses.barlow_twins(views)).backward()
    sum_over_processes(weight.grad)
    return weight.grad / world_size()


def main(folder):
    for name, (method, arguments) in VARIANTS.items():
        model = tiny.adapted(method=method, top_k=1)
        arguments = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8} | arguments
        results = tiny.trainer(model, folder / name, **arguments).train_stream(stream())
        own = folder / f"{name}-{dist.get_rank()}"
        save_file(tiny.tensors(model) | Adapter(model).state.tensors, own.with_suffix(".safetensors"))
        own.with_suffix(".json").write_text(json.dumps(results | {"world_size": dist.get_world_size()}))
    for name in BASELINES:
        model = tiny.method(name, head="both", **WITHOUT_CHANCE.get(name, {}))
        tiny.trainer(model, folder / name, per_device_train_batch_size=8, optim="sgd").train_stream(stream()[:2])
        save_file(model.tensors(), folder / f"{name}-{dist.get_rank()}.safetensors")
    for name, options in TWO_VIEWS.items():
        model = tiny.method(name, **options)
        trainer = tiny.trainer(model, folder / name, per_device_train_batch_size=7, num_train_epochs=1, probes=["knn"])
        results = trainer.train_stream(stream()[:2])
        scores = {"scores": torch.tensor(results["probes"]["knn"]["accuracy_matrix"])}
        save_file(model.tensors() | model.replay | scores, folder / f"{name}-{dist.get_rank()}.safetensors")
    save_file(with_query_slots(folder / "queries"), folder / f"queries-{dist.get_rank()}.safetensors")
    own = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
    save_file({"gradient": gathered_gradient(own)}, folder / f"gathered-{dist.get_rank()}.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
