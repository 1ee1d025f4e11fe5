"""The accuracy of a method's heads on the test sets of a run's tasks."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from timeit import timeit
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.preprocessing import jpeg_side, preprocess
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.growth import BOOTSTRAP, OPEN
from nhlora_hf.learning.interface import PROBE, Scored
from nhlora_hf.tuner.adapter import eval_no_grad

TIMED_IMAGES = 4
TIMINGS = 3


@dataclass(eq=False)
class LabelledPixels(Dataset[dict[str, Any]]):
    examples: Examples
    processor: Any
    rows: dict[str, int]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        pixels = preprocess(self.processor, self.examples.image(index, jpeg_side(self.processor)))
        return {"pixel_values": pixels, "labels": self.rows[self.examples.labels[index]]}


@dataclass
class Evaluator:
    """Reads sets of images through a model, and keeps the frozen blocks' output for as many as fit in the budget."""

    model: Any
    method: Scored
    processor: Any
    batch_size: int
    budget: float  # in gigabytes
    _caches: dict[Hashable, FeatureCache] = field(default_factory=dict, init=False)

    def _cache(self, key: Hashable, examples: Examples) -> FeatureCache:
        if key not in self._caches:
            left = self.budget - sum(cache.gigabytes for cache in self._caches.values())
            self._caches[key] = FeatureCache(self.method, examples, self.processor, self.batch_size, left)
        return self._caches[key]


@dataclass
class HeadEvaluator(Evaluator):
    def __post_init__(self) -> None:
        self.heads = sum(name != PROBE for name in self.method.scorers())
        self._examples: dict[int, Examples] = {}

    def put(self, position: int, examples: Examples | None) -> None:
        self._examples.pop(position, None)
        self._caches.pop(position, None)
        if examples:
            self._examples[position] = examples

    def datasets(self) -> list[LabelledPixels]:
        rows = self._rows()
        return [LabelledPixels(examples, self.processor, rows) for examples in self._examples.values()]

    def accuracies(self, classes: list[list[str]]) -> list[list[float | None]]:
        """For each head, over all classes seen and with no task id; then the first head's, among each task's `classes`.

        None where a test set is absent or gone.
        """
        self._examples = {position: examples for position, examples in self._examples.items() if examples.exist()}
        absent: list[Any] = [None] * (self.heads + 1)
        with eval_no_grad(self.model):
            scores = [self._accuracy(at, own) if at in self._examples else absent for at, own in enumerate(classes)]
        return [list(head) for head in zip(*scores, strict=True)]

    def _accuracy(self, position: int, classes: list[str]) -> list[float]:
        cache, row, device = self._cache(position, self._examples[position]), self._rows(), self.method.device
        rows = torch.tensor([row[name] for name in cache.classes], device=device)
        given = {*classes, *cache.classes}
        foreign = torch.tensor([name not in given for name in row], device=device)
        correct = torch.zeros(self.heads + 1, dtype=torch.long, device=device)
        for batch in cache.batches():
            logits = self.method.head_logits(batch)
            logits = torch.cat([logits, logits[:1].masked_fill(foreign, -torch.inf)])
            correct += (logits.argmax(dim=2) == rows[batch.labels]).sum(dim=1)
        sum_over_processes(correct)
        return [count / len(cache) for count in correct.tolist()]

    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.method.classes)}

    def inference_time_ratio(self, position: int) -> float | None:
        if (examples := self._examples.get(position)) is None:
            return None
        images = map(examples.image, range(min(TIMED_IMAGES, len(examples))))
        pixels = torch.stack([preprocess(self.processor, image) for image in images])
        with eval_no_grad(self.model):
            return inference_time_ratio(self._answer, self.method, pixels.to(self.method.device))

    def _answer(self, pixel_values: Tensor) -> Any:
        if PROBE in self.method.scorers():
            return self.method.probe_features(self.method.frozen_blocks(pixel_values))
        return self.model(pixel_values=pixel_values)


def slot_changes(entry: dict[str, Any]) -> dict[str, int]:
    changes = Counter(event["kind"] for event in entry["consolidation"] if event["kept"])
    return {
        "slots_opened": sum(decision["action"] in (BOOTSTRAP, OPEN) for decision in entry["decisions"]),
        "slots_merged": changes["merge_into_core"] + changes["merge_slots"],
        "slots_pruned": changes["prune"],
    }


def inference_time_ratio(model: Any, method: Scored, pixel_values: Tensor) -> float:
    """Ours over the bare backbone: the best of a few timings each, taken in turn."""

    def seconds(forward: Any) -> float:
        return timeit(lambda: forward(pixel_values)[0].cpu(), number=1)  # the copy waits for a GPU

    timings = []
    for _ in range(TIMINGS):
        ours = seconds(model)
        with method.switched_off():
            timings.append([ours, seconds(method.backbone.stock_forward)])
    ours, bare = torch.tensor(timings).amin(dim=0).tolist()
    return round(ours / bare, 3)
