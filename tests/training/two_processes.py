"""Started by test_ddp.py in each process: three tasks, then a record of what this process ended with."""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import save_file

from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny

VARIANTS = {
    "plain": ("nhlora", {}),
    "checkpointing": ("nhlora", {"gradient_checkpointing": True}),
    "accumulation": ("nhlora", {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}),
    "uncached": ("nhlora", {"prefix_cache_gb": 0}),
    "paper": ("nhlora_paper", {}),
}

BASELINES = ("ranpac", "l2p", "coda_prompt", "cl_lora", "lora")


def stream():
    """The second task opens a slot that the third never selects. Each test set has 21 images."""
    return [tiny.task(classes[:3], 16, tested=7) for classes in tiny.STREAM]


def main(folder):
    for name, (method, arguments) in VARIANTS.items():
        model = tiny.adapted(method=method, top_k=1)
        arguments = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8} | arguments
        results = tiny.trainer(model, folder / name, **arguments).train_stream(stream())
        own = folder / f"{name}-{dist.get_rank()}"
        save_file(tiny.tensors(model) | Adapter(model).state.tensors, own.with_suffix(".safetensors"))
        own.with_suffix(".json").write_text(json.dumps(results | {"world_size": dist.get_world_size()}))
    for name in BASELINES:
        model = tiny.method(name, head="both")
        tiny.trainer(model, folder / name, per_device_train_batch_size=8, optim="sgd").train_stream(stream()[:2])
        save_file(model.tensors(), folder / f"{name}-{dist.get_rank()}.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
