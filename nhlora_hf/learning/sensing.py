"""Sensing: one pass over a task's images, after which only their statistics and a sample of features remain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nhlora_hf.distributed import sum_over_processes, world_size
from nhlora_hf.heads.anomaly import DEPTHS, NormalStatistics, normal_patches, patch_moments
from nhlora_hf.heads.features import Batch
from nhlora_hf.heads.held_out import SAMPLE_IMAGES, HeldOut, NewClasses
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.input_statistics import InputStatistics, InputSums
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.forward import Encoding

PATCH_BYTES = 2**29  # of the patch tokens on which a query trains
GOOD_SAMPLE = 256  # images


def collect_classes(cache: FeatureCache, rows: Tensor, size: int, features_of: Callable[[Batch], Tensor]) -> NewClasses:
    """`rows` are those of the cache's classes in the head. `features_of` gives [B, size], and sees each batch once."""
    device = rows.device
    statistics = ClassStatistics.empty(len(rows), size, device)
    chosen = cache.balanced_sample(SAMPLE_IMAGES)
    sample = HeldOut(torch.zeros(len(chosen), size, device=device), rows[cache.labels[chosen].to(device)])
    place_in_sample = torch.full((len(cache),), -1).index_copy(0, chosen, torch.arange(len(chosen))).to(device)
    for batch in cache.batches():
        features = features_of(batch)
        statistics.add(features, batch.labels)
        places = place_in_sample[batch.positions]
        sample.features[places[places >= 0]] = features[places >= 0]
    statistics.reduce()
    sum_over_processes(sample.features)
    return NewClasses(rows, statistics, sample)


@dataclass
class Sample:
    """A few images, encoded, and the same in every process."""

    labels: Tensor
    features: Tensor
    pooled: Tensor  # [images, adapted blocks, d]: the routers' inputs
    attended: Tensor  # [images, query slots, d]
    variation: Tensor | None = None  # [views, features]: what their augmented views have added to the scatter

    @classmethod
    def blank(cls, adapter: Adapter, cache: FeatureCache, indices: Tensor) -> Self:
        weight, width = adapter.head.weight, adapter.backbone.width
        return cls(
            cache.labels[indices].to(adapter.device),
            weight.new_zeros(len(indices), adapter.head.settings.features),
            weight.new_zeros(len(indices), len(adapter.banks), width),
            weight.new_zeros(len(indices), len(adapter.head.queries), width),
        )

    def logits(self, adapter: Adapter) -> Tensor:
        """[images, classes], as the adapter predicts them."""
        return adapter.head(self.features, self.attended) if adapter.head.queries else adapter.head(self.features)


def encode_sample(adapter: Adapter, cache: FeatureCache, indices: Tensor) -> Sample:
    sample = Sample.blank(adapter, cache, indices)
    for batch in cache.batches(indices):
        encoding = adapter.encode(batch.hidden)
        sample.features[batch.positions] = adapter.features(batch, encoding)
        sample.pooled[batch.positions] = encoding.pooled
        if adapter.head.queries:
            sample.attended[batch.positions] = adapter.head.attend(adapter.query_inputs(encoding, batch.height))
    sum_over_processes(*(own for own in (sample.features, sample.pooled, sample.attended) if own.numel()))
    return sample


@dataclass
class TaskSummary:
    """From one pass over the whole task, with the adapter as it then stood."""

    classes: NewClasses
    routing: list[Tensor]  # for each block, [task classes, slots]: each class's mean routing
    inputs: list[InputStatistics]  # for each block
    query_statistics: list[ClassStatistics]  # for each query slot, of the task's classes
    outputs: Tensor | None  # [images, 1 + retention layers, d], for a teacher
    patches: tuple[Tensor, Tensor] | None  # some images' indices and their `query_inputs`, on the CPU
    good: "GoodImages | None"  # if the task has images of the normal class
    views: Tensor | None = None  # [images]: the bits of each one's augmented views, once those are added


def summarise_task(
    adapter: Adapter,
    cache: FeatureCache,
    rows: Tensor,
    slot_labels: Tensor | None = None,
    keep_outputs: bool = False,
    keep_patches: bool = False,
) -> TaskSummary:
    """One pass over the images. `slot_labels` [query slots, task classes] says which of them each slot takes."""
    banks, width, device = adapter.banks, adapter.backbone.width, adapter.device
    routing = [torch.zeros(len(rows), len(bank.ranks), device=device) for bank in banks]
    inputs = InputSums(len(rows), len(banks), width, device)
    query_statistics = [ClassStatistics.empty(len(rows), width, device) for _ in adapter.head.queries]
    layers = 1 + max(len(set(adapter.config.retention_layers or [])), 1)
    outputs = torch.zeros(len(cache), layers, width, device=device) if keep_outputs else None
    patches = _PatchSample(adapter, cache) if keep_patches else None

    is_good = torch.tensor([name == adapter.config.normal_class for name in cache.classes])[cache.labels]
    good = GoodImages(adapter, cache, is_good) if is_good.any() else None

    def features_of(batch: Batch) -> Tensor:
        encoding = adapter.encode(batch.hidden)
        if good:
            good.add(batch, encoding)
        inputs.add(encoding.pooled, batch.labels)
        for sums, bank, pooled in zip(routing, banks, encoding.pooled.unbind(dim=1), strict=True):
            sums.index_add_(0, batch.labels, bank.routes.weights(pooled))
        if outputs is not None:
            outputs[batch.positions] = torch.cat([encoding.token[:, None], encoding.retained], dim=1)
        if query_statistics or patches:
            tokens = adapter.query_inputs(encoding, batch.height)
            if query_statistics:
                for slot, attended in enumerate(adapter.head.attend(tokens).unbind(dim=1)):
                    taken = slice(None) if slot_labels is None else slot_labels[slot, batch.labels]
                    query_statistics[slot].add(attended[taken], batch.labels[taken])
            if patches:
                patches.add(tokens, batch.positions)
        return adapter.features(batch, encoding)

    new = collect_classes(cache, rows, adapter.head.settings.features, features_of)
    inputs.reduce()
    for statistics in query_statistics:
        statistics.reduce()
    sum_over_processes(*(sums for sums in [*routing, outputs] if sums is not None and sums.numel()))
    routing = [sums / new.statistics.counts[:, None] for sums in routing]
    return TaskSummary(
        new,
        routing,
        inputs.input_statistics(),
        query_statistics,
        outputs,
        patches.gathered() if patches else None,
        good and good.gathered(),
    )


class GoodImages:
    """The patches of a task's images of the normal class: the moments of all, and a sample to cross-validate on."""

    def __init__(self, adapter: Adapter, cache: FeatureCache, is_good: Tensor) -> None:
        self.adapter, self.is_good, self.images = adapter, is_good, int(is_good.sum())
        patch, width = adapter.backbone.patch_size, adapter.backbone.width
        shape = torch.Size([DEPTHS, cache.height // patch, cache.width // patch, width])
        chosen = is_good.nonzero().flatten()[: min(max(PATCH_BYTES // (4 * shape.numel()), 1), GOOD_SAMPLE)]
        self.places = torch.full((len(cache),), -1).index_copy(0, chosen, torch.arange(len(chosen)))
        self.sample = torch.zeros(len(chosen), *shape)
        self.moments = NormalStatistics.empty(width).moments.double()

    def add(self, batch: Batch, encoding: Encoding) -> None:
        positions = batch.positions.cpu()
        patches = normal_patches(self.adapter.backbone, encoding.states, batch.height)
        self.moments += patch_moments(patches[self.is_good[positions].to(patches.device)]).cpu()
        places = self.places[positions]
        self.sample[places[places >= 0]] = patches.cpu()[places >= 0]

    def gathered(self) -> Self:
        self.moments = self.moments.float()
        sum_on_cpu(self.adapter.device, self.moments, self.sample)
        return self


def sum_on_cpu(device: torch.device, *tensors: Tensor) -> None:
    """Sum tensors that stay on the CPU over all processes. They travel in parts, by way of the processes' device."""
    for part in (part for tensor in tensors for part in tensor.split(64)) if world_size() > 1 else ():
        own = part.to(device)
        sum_over_processes(own)
        part.copy_(own)


class _PatchSample:
    """The patch tokens of a balanced sample of a task's images, as many as fit in `PATCH_BYTES`."""

    def __init__(self, adapter: Adapter, cache: FeatureCache) -> None:
        self.device = adapter.device
        patches = (cache.height // adapter.backbone.patch_size) * (cache.width // adapter.backbone.patch_size)
        shape = torch.Size([patches, adapter.backbone.width + 2])
        self.indices = cache.balanced_sample(min(PATCH_BYTES // (4 * shape.numel()), SAMPLE_IMAGES))
        self.places = torch.full((len(cache),), -1).index_copy(0, self.indices, torch.arange(len(self.indices)))
        self.tokens = torch.zeros(len(self.indices), *shape)

    def add(self, tokens: Tensor, positions: Tensor) -> None:
        places = self.places[positions.cpu()]
        self.tokens[places[places >= 0]] = tokens.cpu()[places >= 0]

    def gathered(self) -> tuple[Tensor, Tensor]:
        sum_on_cpu(self.device, self.tokens)
        return self.indices, self.tokens
