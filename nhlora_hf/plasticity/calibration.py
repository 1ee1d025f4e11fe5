"""Head calibration: the class rows, a scale that makes scores probabilities, and the rejection thresholds."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.plasticity.memory import QUANTILES, Confidence, Memory
from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.plasticity.whitening import fit_whitened
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.head import TRAINING_SCALE, CosineHead

FOLDS = 4


def calibrate(adapter: Adapter, memory: Memory) -> None:
    """Rebuild the head from the stored statistics."""
    head, confidence = adapter.head, memory.confidence
    confidence.units = _fit(head, adapter, memory.moments)
    weights = confidence.images.clamp_max(QUANTILES)  # so that large classes do not speak for all
    if not weights.any():
        head.scale.fill_(TRAINING_SCALE)
        head.thresholds = torch.full_like(weights, -1.0)
        return
    head.scale = ((confidence.log_scale * weights).sum() / weights.sum()).exp() / confidence.units.mean()
    level = _weighted_quantiles(confidence.quantiles, weights, weights.new_tensor([adapter.config.reject_rate]))
    head.thresholds = level * confidence.units


def score_held_out(adapter: Adapter, memory: Memory, features: Tensor, rows: Tensor) -> None:
    """Record how images score under heads that were fitted without them. The moments must hold them."""
    scorable = memory.moments.counts[rows] > 1
    features, rows = features[scorable], rows[scorable]
    if not len(rows):
        return
    order = rows.argsort(stable=True)
    features, rows = features[order], rows[order]
    head = copy.deepcopy(adapter.head)
    relative, tops = features.new_zeros(len(rows), len(memory.moments.counts)), features.new_zeros(len(rows))
    # Taking a fold out may leave nothing but rounding errors, which the ridge must outweigh.
    floor = float(memory.moments.covariance().diagonal() @ memory.moments.gain(adapter.backbone.width).square()) / 2
    for fold in range(min(FOLDS, len(rows))):
        held, moments = slice(fold, None, FOLDS), copy.deepcopy(memory.moments)
        moments.add(features[held], rows[held], sign=-1)
        units = _fit(head, adapter, moments, floor)
        cosines = head.cosines(features[held])
        relative[held] = cosines / units.mean()
        top, best = cosines.max(dim=1)
        tops[held] = top / units[best]
    log_scale = _best_log_scale(relative, rows)
    for row in rows.unique().tolist():
        own = tops[rows == row]
        add_scores(memory.confidence, row, len(own), own, log_scale)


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


def _fit(head: CosineHead, adapter: Adapter, moments: Moments, floor: float = 0.0) -> Tensor:
    if adapter.config.head == "learnt":
        return torch.ones_like(moments.counts)
    return fit_whitened(head, moments, adapter.backbone.width, adapter.config.shrinkage, floor)


def _best_log_scale(scores: Tensor, rows: Tensor) -> Tensor:
    """Temperature scaling. Platt's smoothed targets keep the scale finite when no image is wrong."""
    candidates, rivals = torch.linspace(0, 4.5, 91, device=scores.device), scores.shape[1] > 1
    if not rivals:
        return candidates.new_tensor(2.0)
    doubt = 1 / (len(rows) + 2)
    losses = [F.cross_entropy(scores * value.exp(), rows, label_smoothing=doubt) for value in candidates]
    return candidates[torch.stack(losses).argmin()]


def _weighted_quantiles(values: Tensor, row_weights: Tensor, levels: Tensor) -> Tensor:
    used = row_weights > 0
    ordered, order = values[used].flatten().sort(stable=True)
    mass = row_weights[used].repeat_interleave(values.shape[1])[order].cumsum(0)
    return ordered[torch.searchsorted(mass, levels * mass[-1]).clamp_max(len(ordered) - 1)]
