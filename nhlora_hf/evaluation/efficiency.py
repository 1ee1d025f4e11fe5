"""The paper's efficiency figures for one task."""

import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.plasticity.plan import BOOTSTRAP, OPEN
from nhlora_hf.tuner.adapter import Adapter

TIMINGS = 3


def stored_parameters(adapter: Adapter) -> int:
    """The numbers that inference needs, head included; none before the first task."""
    return sum(tensor.numel() for tensor in adapter.tensors().values()) if adapter.config.task_index else 0


def efficiency(adapter: Adapter, parameters_before: int, seconds: float) -> dict[str, Any]:
    entry, stored = adapter.state.log[-1], stored_parameters(adapter)
    changes = Counter(event["kind"] for event in entry["consolidation"] if event["kept"])
    return {
        "parameters_added": stored - parameters_before,
        "parameters_stored": stored,
        "head_parameters": sum(tensor.numel() for tensor in adapter.head.state_dict().values()),
        "active_rank": sum(adapter.config.shared_rank + sum(bank.ranks) for bank in adapter.banks),
        "slots_opened": sum(decision["action"] in (BOOTSTRAP, OPEN) for decision in entry["decisions"]),
        "slots_merged": changes["merge_into_core"] + changes["merge_slots"],
        "slots_pruned": changes["prune"],
        "training_seconds": round(seconds, 2),
    }


def inference_time_ratio(adapter: Adapter, pixel_values: Tensor) -> float:
    """Ours over the bare backbone: the best of a few timings each, taken in turn."""

    def seconds(forward: Any) -> float:
        started = time.perf_counter()
        forward(pixel_values)[0].cpu()  # waits for a GPU
        return time.perf_counter() - started

    timings = []
    with adapter.measuring():
        for _ in range(TIMINGS):
            ours = seconds(adapter.model)
            with adapter.switched_off():
                timings.append([ours, seconds(adapter.backbone.stock_forward)])
    ours, bare = torch.tensor(timings).amin(dim=0).tolist()
    return round(ours / bare, 3)
