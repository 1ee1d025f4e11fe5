"""Head calibration: the class rows, a scale that makes scores probabilities, and the rejection thresholds."""

import copy

import torch
from torch import Tensor

from nhlora_hf.plasticity.held_out import HeldOut, best_log_scale
from nhlora_hf.plasticity.memory import QUANTILES, Confidence, Memory
from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.plasticity.prefix_gain import chosen_gain, gain_losses
from nhlora_hf.plasticity.whitening import fit_whitened
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.head import TRAINING_SCALE, CosineHead


def calibrate(adapter: Adapter, memory: Memory) -> None:
    """Rebuild the head from the stored statistics."""
    head, confidence = adapter.head, memory.confidence
    confidence.units = _fit(head, adapter, memory.moments, confidence)
    weights = confidence.images.clamp_max(QUANTILES)  # so that large classes do not speak for all
    if not weights.any():
        head.scale.fill_(TRAINING_SCALE)
        head.thresholds = torch.full_like(weights, -1.0)
        return
    head.scale = ((confidence.log_scale * weights).sum() / weights.sum()).exp() / confidence.units.mean()
    level = _weighted_quantiles(confidence.quantiles, weights, weights.new_tensor([adapter.config.reject_rate]))
    head.thresholds = level * confidence.units


def score_held_out(adapter: Adapter, memory: Memory, sample: HeldOut) -> None:
    """Record how images score under heads that were fitted without them. The moments must hold them."""
    confidence, width = memory.confidence, adapter.backbone.width
    confidence.gain_losses += gain_losses(sample, memory.moments, width, adapter.config)
    head, scored = copy.deepcopy(adapter.head), []
    for fold in sample.folds(memory.moments, width):
        units = _fit(head, adapter, fold.others, confidence, fold.floor)
        cosines = head.cosines(fold.features)
        top, best = cosines.max(dim=1)
        scored.append((cosines / units.mean(), top / units[best], fold.rows))
    if not scored:
        return
    relative, tops, rows = (torch.cat(parts) for parts in zip(*scored, strict=True))
    log_scale, _ = best_log_scale(relative, rows)
    for row in rows.unique().tolist():
        own = tops[rows == row]
        add_scores(confidence, row, len(own), own, log_scale)


def add_scores(confidence: Confidence, row: int, images: float, scores: Tensor, log_scale: Tensor) -> None:
    """Mix `scores`, which stand for `images` images, into a class's record."""
    held = float(confidence.images[row])
    if images:
        values = torch.cat([confidence.quantiles[row], scores])
        weights = values.new_tensor([held / QUANTILES] * QUANTILES + [images / len(scores)] * len(scores))
        levels = (torch.arange(QUANTILES, device=values.device) + 0.5) / QUANTILES
        confidence.quantiles[row] = _weighted_quantiles(values[:, None], weights, levels)
        confidence.log_scale[row] = confidence.log_scale[row].lerp(log_scale, images / (held + images))
        confidence.images[row] += images


def _fit(head: CosineHead, adapter: Adapter, moments: Moments, confidence: Confidence, floor: float = 0.0) -> Tensor:
    config = adapter.config
    if config.head == "learnt":
        return torch.ones_like(moments.counts)
    gain = chosen_gain(confidence.gain_losses, config)
    return fit_whitened(head, moments, adapter.backbone.width, config.shrinkage, gain, floor)


def _weighted_quantiles(values: Tensor, row_weights: Tensor, levels: Tensor) -> Tensor:
    used = row_weights > 0
    ordered, order = values[used].flatten().sort(stable=True)
    mass = row_weights[used].repeat_interleave(values.shape[1])[order].cumsum(0)
    return ordered[torch.searchsorted(mass, levels * mass[-1]).clamp_max(len(ordered) - 1)]
