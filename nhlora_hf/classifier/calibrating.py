"""`calibrate`: the softmax scale and the novelty scores, fitted to images from where the classifier is used."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nhlora_hf.data.annotations import UNKNOWN
from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import require
from nhlora_hf.heads.anomaly import NormalStatistics, image_scores, normal_patches
from nhlora_hf.heads.calibration import QUANTILES
from nhlora_hf.heads.held_out import best_log_scale
from nhlora_hf.heads.multi_label import Regressions
from nhlora_hf.heads.novelty import by_cosine
from nhlora_hf.learning.editing import commit_change, refit_head
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.index import image_keys
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import LearningState, read_state
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import EditRecord

MIN_IMAGES = 2 * QUANTILES
MAX_IMAGES = 4096  # more change nothing that can be measured
# The calibration counts as this many held-out images of each class, so that later top-ups hardly dilute it.
WEIGHT = 1000.0
BATCH_SIZE = 8
BINS = 15


def calibrate_on(adapter: Adapter, processor: Any, examples: Examples) -> dict[str, Any]:
    """What `Classifier.calibrate` returns."""
    config, state = adapter.config, read_state(adapter)
    require(
        len(config.classes) > 1 or config.multi_label or config.normal_class,
        "an adapter of one class has no scores to calibrate",
    )
    is_learnt = torch.isin(image_keys(examples), state.index.digests).numpy()
    if config.multi_label:
        is_known = (examples.annotated().of_labels(config.classes) >= 0).any(axis=1)
    else:
        is_known = np.isin(examples.labels, config.classes)
    usable = np.flatnonzero(is_known & ~is_learnt).tolist()
    left_out = {"learnt": int(is_learnt.sum()), "unknown": len(examples) - len(usable) - int(is_learnt.sum())}
    require(
        len(usable) >= MIN_IMAGES,
        f"calibration needs {MIN_IMAGES} images of known classes that were never learnt, and a few hundred are better. "
        f"The data has {len(usable)}, beside {left_out['learnt']} learnt and {left_out['unknown']} of other classes",
    )
    # An even sample keeps the classes' shares, which are part of where the classifier is used.
    examples = examples.select(usable[:: -(-len(usable) // MAX_IMAGES)])
    cache = FeatureCache(adapter, examples, processor, BATCH_SIZE, budget=0)
    if state.normal:
        _calibrate_anomaly(adapter, state.normal, cache)
    errors = (_calibrate_labels if state.labels else _calibrate_classes)(adapter, state, cache)

    # Like an edit, it changes no feature and no class statistic.
    no_edit = EditRecord(rename={}, merge={}, retire=[])
    commit_change(adapter, state, "scores calibrated", {"edit": no_edit, "calibrated": len(examples)})
    return {"images": len(examples), "left_out": left_out, "error_before": errors[0], "error_after": errors[1]}


def _calibrate_anomaly(adapter: Adapter, normal: NormalStatistics, cache: FeatureCache) -> None:
    name = adapter.config.normal_class
    good = torch.tensor([label == name for label in cache.examples.labels]).nonzero().flatten()
    require(len(good) >= QUANTILES, f"calibration needs {QUANTILES} images of the normal class, and has {len(good)}")
    normal.scores = torch.zeros_like(normal.scores)
    for batch in cache.batches(good):
        patches = normal_patches(adapter.backbone, adapter.encode(batch.hidden).states, batch.height)
        normal.record_scores(image_scores(adapter.head.normal.heat(patches)))


def _calibrate_labels(adapter: Adapter, state: LearningState, cache: FeatureCache) -> list[float]:
    """Those that the images show and lack. Returns the expected calibration error before and after."""
    head: Any = adapter.head
    assert state.labels is not None
    features = encode_sample(adapter, cache, torch.arange(len(cache))).features
    truth, before = torch.from_numpy(cache.examples.annotated().of_labels(adapter.config.classes)), head(features)
    truth[:, ~((truth == 0).any(dim=0) & (truth == 1).any(dim=0))] = UNKNOWN
    require((truth >= 0).any(), "calibration needs images with a label and images without it")
    state.labels.scores[(truth >= 0).any(dim=0)] = 0
    state.labels.record_scores(
        Regressions(state.labels, adapter.backbone.width).scores(head.reduce(features).cpu()), truth
    )
    refit_head(adapter, state)
    shares = (logits.cpu().sigmoid()[truth >= 0] for logits in (before, head(features)))
    return [calibration_error(torch.stack([1 - own, own], dim=1), truth[truth >= 0]) for own in shares]


def _calibrate_classes(adapter: Adapter, state: LearningState, cache: FeatureCache) -> list[float]:
    """Returns the expected calibration error before and after."""
    head, examples = adapter.head, cache.examples
    numbers = {name: number for number, name in enumerate(adapter.config.classes)}
    sample = encode_sample(adapter, cache, torch.arange(len(cache)))
    labels = torch.tensor([numbers[name] for name in examples.labels], device=adapter.device)
    before = sample.logits(adapter)

    confidence, mean_expected = state.confidence, state.confidence.expected.mean()
    log_scale = torch.zeros_like(mean_expected)
    for _ in range(1 if head.members is None else 3):  # a merged class's logit is not quite linear in the scale
        log_scale, _ = best_log_scale((sample.logits(adapter) / head.scale / mean_expected, labels))
        head.scale = log_scale.exp() / mean_expected
    confidence.images = torch.full_like(confidence.images, WEIGHT)
    confidence.log_scale = torch.full_like(confidence.log_scale, float(log_scale))
    refit_head(adapter, state)  # `by_cosine` reads the expected cosines from the thresholds
    confidence.quantiles[:] = _quantiles(by_cosine(head, sample.logits(adapter)) / mean_expected)
    if confidence.distances is not None and (familiarity := head.familiarity(sample.features)) is not None:
        confidence.distances[:] = _quantiles(familiarity)
    refit_head(adapter, state)
    return [calibration_error(logits.softmax(dim=1), labels) for logits in (before, sample.logits(adapter))]


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """The expected calibration error: the mean gap between the top score and the accuracy, over bins of that score."""
    scores, answers = probabilities.max(dim=1)
    bins = (scores * BINS).long().clamp_max(BINS - 1)
    gaps = scores.new_zeros(BINS).index_add(0, bins, scores - (answers == labels).float())
    return float(gaps.abs().sum() / len(labels))


def _quantiles(scores: Tensor) -> Tensor:
    levels = (np.arange(QUANTILES) + 0.5) / QUANTILES
    return scores.new_tensor(np.quantile(scores.cpu().numpy(), levels, method="weibull"))
