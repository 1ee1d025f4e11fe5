"""The test sets of a run's tasks. Their frozen prefixes never change, so they are kept while the budget lasts."""

from typing import Any

import torch
from torch.utils.data import Dataset

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.feed import Feed, preprocess
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.evaluation.efficiency import inference_time_ratio
from nhlora_hf.tuner.adapter import Adapter

TIMED_IMAGES = 4


class LabelledPixels(Dataset[dict[str, Any]]):
    def __init__(self, examples: Examples, processor: Any, rows: dict[str, int]) -> None:
        self.examples, self.processor, self.rows = examples, processor, rows

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        pixels = preprocess(self.processor, self.examples.image(index))
        return {"pixel_values": pixels, "labels": self.rows[self.examples.labels[index]]}


class TaskTests:
    def __init__(self, adapter: Adapter, processor: Any, batch_size: int, budget: float) -> None:
        self.adapter, self.processor, self.batch_size, self.budget = adapter, processor, batch_size, budget
        self._examples: dict[int, Examples] = {}
        self._feeds: dict[int, Feed] = {}

    def put(self, position: int, examples: Examples | None) -> None:
        self._examples.pop(position, None)
        self._feeds.pop(position, None)
        if examples:
            self._examples[position] = examples

    def datasets(self) -> list[LabelledPixels]:
        rows = {name: row for row, name in enumerate(self.adapter.config.classes)}
        return [LabelledPixels(examples, self.processor, rows) for examples in self._examples.values()]

    def accuracies(self, tasks: int) -> list[float | None]:
        """Over all classes seen, with no task id; None where a test set is absent or its files are gone."""
        self._examples = {position: examples for position, examples in self._examples.items() if examples.exist()}
        with self.adapter.measuring():
            return [self._accuracy(position) if position in self._examples else None for position in range(tasks)]

    def _accuracy(self, position: int) -> float:
        adapter = self.adapter
        if position not in self._feeds:
            left = self.budget - sum(feed.gigabytes for feed in self._feeds.values())
            self._feeds[position] = Feed(adapter, self._examples[position], self.processor, self.batch_size, left)
        feed = self._feeds[position]
        rows, correct = adapter.rows(feed.classes), torch.zeros((), dtype=torch.long, device=adapter.device)
        for batch in feed.batches():
            logits = adapter.head(batch.features(adapter.encode(batch.prefix).token))
            correct += (logits.argmax(dim=1) == rows[batch.labels]).sum()
        sum_over_processes(correct)
        return int(correct) / len(feed)

    def inference_time_ratio(self, position: int) -> float | None:
        if (examples := self._examples.get(position)) is None:
            return None
        images = map(examples.image, range(min(TIMED_IMAGES, len(examples))))
        pixels = torch.stack([preprocess(self.processor, image) for image in images])
        return inference_time_ratio(self.adapter, pixels.to(self.adapter.device))
