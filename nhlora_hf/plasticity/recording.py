"""The last pass over a task's images, after which only statistics of them remain."""

import torch
from torch import Tensor

from nhlora_hf.data.feed import Feed
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.plasticity.calibration import score_held_out
from nhlora_hf.plasticity.drift import Drift
from nhlora_hf.plasticity.held_out import HeldOut
from nhlora_hf.plasticity.memory import Memory
from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.plasticity.teacher import Teacher
from nhlora_hf.tuner.adapter import Adapter


class Recording:
    def __init__(self, adapter: Adapter, feed: Feed, rows: Tensor, watch: tuple[Teacher, Drift] | None = None) -> None:
        """With `watch`, the same pass shows the drift how the features moved."""
        self.adapter, self.rows = adapter, rows
        banks, device, features = adapter.banks, adapter.device, adapter.head.weight.shape[1]
        self.moments = Moments.empty(len(feed.classes), features, device)
        routing = [torch.zeros(len(feed.classes), len(bank.ranks), device=device) for bank in banks]
        self._sample = HeldOut(feed, self.rows, features)

        for batch in feed.batches():
            encoding = adapter.encode(batch.prefix)
            joined = batch.features(encoding.token)
            self.moments.add(joined, batch.labels)
            self._sample.add(batch.positions, joined)
            for sums, bank, pooled in zip(routing, banks, encoding.pooled.unbind(dim=1), strict=True):
                sums.index_add_(0, batch.labels, bank.routes.weights(pooled))
            if watch is not None:
                teacher, drift = watch
                drift.add(batch.features(teacher(batch.positions, batch.prefix)[0]), encoding.token)
        self.moments.reduce()
        self._sample.reduce()
        sum_over_processes(*(sums for sums in routing if sums.numel()))
        self.routing = [sums / self.moments.counts[:, None] for sums in routing]

    def usage(self) -> list[Tensor]:
        """Equation 40 for each block."""
        return [self.moments.counts @ routing / self.moments.counts.sum() for routing in self.routing]

    def store(self, memory: Memory) -> None:
        memory.add_routing(self.rows, self.moments.counts, self.routing)
        memory.moments.merge(self.moments, self.rows)
        score_held_out(self.adapter, memory, self._sample)
