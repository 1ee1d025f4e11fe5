"""Warm-up sensing (equations 1 to 9): what the model, as it stands, makes of a new task."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.data.feature_cache import FeatureCache
from nhlora_hf.devices import off_mps
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.heads.base import TRAINING_SCALE
from nhlora_hf.heads.calibration import QUANTILES
from nhlora_hf.methods.nhlora.input_statistics import InputStatistics, input_statistics_of
from nhlora_hf.methods.nhlora.lowrank import effective_rank
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.layer import fresh_down


@dataclass
class Sample:
    """A few images, encoded, and the same in every process."""

    labels: Tensor
    features: Tensor
    pooled: Tensor

    def input_statistics(self) -> list[InputStatistics]:
        return input_statistics_of(self.pooled, self.labels)


@dataclass
class WarmUp:
    sample: Sample
    gradient_norms: Tensor  # [blocks]
    gradient_ranks: list[float]
    entropy: float  # as a share of the most possible
    error_rate: float  # of the temporary head


def encode_sample(adapter: Adapter, cache: FeatureCache, indices: Tensor) -> Sample:
    sample = _blank_sample(adapter, cache, indices)
    for batch in cache.batches(indices):
        encoding = adapter.encode(batch.hidden)
        sample.features[batch.positions] = adapter.features(batch, encoding)
        sample.pooled[batch.positions] = encoding.pooled
    sum_over_processes(sample.features, sample.pooled)
    return sample


def warm_up(adapter: Adapter, cache: FeatureCache, rows: Tensor) -> WarmUp:
    """Sketch each layer's weight gradient under a temporary head, whose `rows` start with the task's classes.

    A zero update Z Ω added to a layer has the gradient G Ωᵀ: a random projection of the full G.
    """
    indices = cache.balanced_sample(adapter.config.warmup_images)
    sample, entropy = _blank_sample(adapter, cache, indices), torch.zeros((), device=adapter.device)
    layers, rank = [layer for bank in adapter.banks for layer in bank.layers], 2 * adapter.config.r_max
    probes = [layer.shared_B.new_zeros(len(layer.shared_B), rank).requires_grad_() for layer in layers]
    sketches = [torch.zeros_like(probe) for probe in probes]
    hooks = [
        layer.register_forward_hook(partial(_probe, fresh_down(rank, layer.shared_A.shape[1]).to(probe), probe))
        for layer, probe in zip(layers, probes, strict=True)
    ]
    try:
        for batch in cache.batches(indices):
            with torch.enable_grad():
                encoding = adapter.encode(batch.hidden)
                logits = TRAINING_SCALE * encoding.token @ rows.T
                loss = F.cross_entropy(logits, batch.labels, reduction="sum") / len(indices)
            for sketch, gradient in zip(sketches, torch.autograd.grad(loss, probes), strict=True):
                sketch += gradient
            entropy += torch.special.entr(logits.softmax(dim=1)).sum()
            sample.features[batch.positions] = adapter.features(batch, encoding)
            sample.pooled[batch.positions] = encoding.pooled
    finally:
        for hook in hooks:
            hook.remove()
    sum_over_processes(sample.features, sample.pooled, entropy, *sketches)
    sketches = [off_mps(sketch) for sketch in sketches]
    measures = torch.tensor([[s.square().sum(), effective_rank(torch.linalg.svdvals(s))] for s in sketches])
    energy, ranks = measures.reshape(len(adapter.banks), -1, 2).mean(dim=1).unbind(dim=1)
    most = len(indices) * torch.tensor(len(rows)).log()
    wrong = (sample.features[:, : adapter.backbone.width] @ rows.T).argmax(dim=1) != sample.labels
    norms = energy.sqrt().to(adapter.device)
    return WarmUp(sample, norms, ranks.tolist(), float(entropy) / float(most), float(wrong.float().mean()))


def claimed_share(adapter: Adapter, state: LearningState, sample: Sample, rows: Tensor) -> float:
    """The share of new classes' images that another class claims as surely as its own median image."""
    confidence = state.confidence
    rivals = (confidence.images > 0).index_fill(0, rows, False)
    features = sample.features[state.statistics.counts[rows[sample.labels]] == 0]
    if not len(features) or rivals.sum() < 3:  # with fewer, centring makes a class claim half of everything
        return 0.0
    scores, best = adapter.head.cosines(features)[:, rivals].max(dim=1)
    medians = (confidence.quantiles[:, QUANTILES // 2] * confidence.units)[rivals]
    return float((scores >= medians[best]).float().mean())


def _blank_sample(adapter: Adapter, cache: FeatureCache, indices: Tensor) -> Sample:
    weight = adapter.head.weight
    return Sample(
        cache.labels[indices].to(adapter.device),
        weight.new_zeros(len(indices), weight.shape[1]),
        weight.new_zeros(len(indices), len(adapter.banks), adapter.backbone.width),
    )


def _probe(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    return outputs + F.linear(F.linear(inputs[0].to(down.dtype), down), up)
