"""The image size of a first round. Large photos are resized, and a small defect may not survive that."""

import logging
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.hold_out import held_groups
from nhlora_hf.data.images import undecoded
from nhlora_hf.defaults import MAX_IMAGE_SIZE
from nhlora_hf.distributed import on_main_process
from nhlora_hf.heads.held_out import FOLDS, best_log_scale
from nhlora_hf.heads.lda import WhitenedHead
from nhlora_hf.heads.statistics import ClassStatistics, Fold
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.tuner.adapter import Adapter

MAX_CLASSES, MAX_IMAGES = 12, 144  # of the sample on which sizes are compared
MIN_IMAGES = 24
MAX_UPSCALING = 1.1
EASY = 0.05  # with fewer held-out errors than this share, no larger size is tried
BLIND = 0.75  # with this share of the errors of guessing, a still larger size is tried although one has not helped
STANDARD_ERRORS = 2.0  # by which a larger size must lower the held-out log loss
BATCH_SIZE = 2
logger = logging.getLogger("nhlora_hf.classifier.findings")


def with_size(processor: Any, side: int) -> Any:
    return type(processor).from_dict(processor.to_dict() | {"size": {"height": side, "width": side}})


def choose_image_size(adapter: Adapter, processor: Any, examples: Examples) -> int:
    """The processor's side, or the multiple of it up to which cross-validation of the head shows a significant gain."""
    classes = sorted(examples.classes, key=lambda name: -len(examples.by_class[name]))[:MAX_CLASSES]
    sample = examples.of_classes(classes, MAX_IMAGES // len(classes))
    usual = side = processor.size["height"]
    if len(classes) < 2 or len(sample) < MIN_IMAGES:
        return side
    larger = range(2 * usual, int(min(MAX_UPSCALING * _median_side(sample), MAX_IMAGE_SIZE)) + 1, usual)
    if not larger:
        return side
    losses, errors = _cross_validate(adapter, processor, sample)
    first_errors = errors
    for candidate in larger:
        if errors < EASY:
            break
        logger.info("%.0f%% of a sample is misclassified at %d px, so %d px is tried", 100 * errors, side, candidate)
        found, found_errors = _cross_validate(adapter, with_size(processor, candidate), sample)
        gains = losses - found
        if gains.mean() > STANDARD_ERRORS * gains.std() / len(gains) ** 0.5:
            side, losses, errors = candidate, found, found_errors
        elif errors < BLIND * (1 - 1 / len(classes)):
            break
    if side > usual:
        figures = side, usual, 100 * first_errors, 100 * errors, usual
        logger.warning(
            "learning at %d px, since %d px loses detail: the sample's errors fall from %.0f%% to %.0f%%. Every "
            "prediction takes longer; pass --image_size %d to keep the usual size",
            *figures,
        )
    return side


def _median_side(examples: Examples) -> float:
    """Of a square with the same area."""
    sides = []
    for index in range(0, len(examples), len(examples) // 16 + 1):
        with undecoded(examples.source(index), examples.name(index)) as image:
            sides.append((image.width * image.height) ** 0.5)
    return median(sides)


def _cross_validate(adapter: Adapter, processor: Any, sample: Examples) -> tuple[Tensor, float]:
    """Each image's log loss under a head that was fitted without it, in the sample's order, and the share of errors."""
    cache = FeatureCache(adapter, sample, processor, BATCH_SIZE, budget=0)
    rows = torch.arange(len(sample.classes), device=adapter.device)
    features = encode_sample(adapter, cache, torch.arange(len(cache))).features
    labels = rows[cache.labels.to(adapter.device)]
    statistics = ClassStatistics.empty(len(rows), features.shape[1], adapter.device)
    statistics.add(features, labels)
    head = WhitenedHead(replace(adapter.head.settings, distances=False), len(rows)).to(adapter.device)
    fit = head.fitter(statistics, 1.0)

    # The folds come from the pixels, so that they are the same at every size.
    groups = [group for own in held_groups(sample, 0.99, seed=0) for group in own]
    scores = torch.zeros(len(sample), len(rows), device=adapter.device)
    for start in range(min(FOLDS, len(groups))):
        held = [index for group in groups[start::FOLDS] for index in group]
        unit = fit(Fold(statistics, features[held], labels[held])).mean()
        scores[held] = head.cosines(features[held]) / unit
    scored = scores.any(dim=1)
    if scored.sum() < 2:
        return torch.zeros(2), 0.0
    errors = (scores.argmax(dim=1) != labels)[scored].float().mean()
    # One process decides, so that rounding cannot make them differ.
    return on_main_process(lambda: (best_log_scale((scores[scored], labels[scored]))[1].cpu(), float(errors)))
