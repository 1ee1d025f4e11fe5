"""How a round runs: its arguments, image size, precision and held-back images, or those of an earlier attempt."""

import json
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.backbones.precision import chosen_precision
from nhlora_hf.data.decoding import round_decoding
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.images import undecoded
from nhlora_hf.data.streams import Task, held_groups, split_off
from nhlora_hf.defaults import CONFIG_NAME, FINDINGS_LOGGER, MAX_IMAGE_SIZE
from nhlora_hf.distributed import as_on_main_host, on_main_process
from nhlora_hf.errors import require
from nhlora_hf.heads.held_out import FOLDS, best_log_scale
from nhlora_hf.heads.lda import WhitenedHead
from nhlora_hf.heads.statistics import ClassStatistics, Fold
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.results import RESULTS_NAME
from nhlora_hf.storage.delivery import work_folder
from nhlora_hf.storage.folder import read_snapshot
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.tuner.adapter import Adapter, Snapshot

MAX_PER_CLASS = 10  # images that are held back
MAX_CLASSES, MAX_IMAGES = 12, 144  # of the sample on which sizes are compared
MIN_IMAGES = 24
MAX_UPSCALING = 1.1
EASY = 0.05  # with fewer held-out errors than this share, no larger size is tried
BLIND = 0.75  # with this share of the errors of guessing, a still larger size is tried although one has not helped
STANDARD_ERRORS = 2.0  # by which a larger size must lower the held-out log loss
SIZE_BATCH = 2  # images at once while sizes are compared, as the larger ones are costly
logger = logging.getLogger(FINDINGS_LOGGER)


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
    cache = FeatureCache(adapter, sample, processor, SIZE_BATCH, budget=0)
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


def finished_round(output_dir: Path) -> Snapshot | None:
    """The adapter that an earlier attempt delivered, if any did.

    Args:
        output_dir: Where the adapter is to go.
    """
    if not on_main_process((output_dir / CONFIG_NAME).is_file):
        return None
    return read_snapshot(as_on_main_host(output_dir))


def begun_with(args: ContinualArguments) -> dict[str, Any] | None:
    """The settings of the run that `args` resume, if they resume one. It must go on under those.

    Args:
        args: Their `output_dir` need not exist.
    """
    try:
        config = _recorded_settings(args.output_dir) if args.resume else {}
        return config if isinstance(config["preprocessing"], dict) else None
    except (OSError, ValueError, KeyError, TypeError):  # the trainer names a damaged record
        return None


def _recorded_settings(run: str) -> dict[str, Any]:
    return json.loads(on_main_process(Path(run, RESULTS_NAME).read_bytes))["config"]


def in_order_begun(examples: Examples, run: str) -> Examples:
    """A round that began on a data set's rows in their own order must go on in that order.

    Args:
        examples: The round's images.
        run: The round's hidden folder, which need not exist.
    """
    try:
        begun = _recorded_settings(run)["data_fingerprint"]
    except (OSError, ValueError, KeyError, TypeError):  # the trainer names a damaged record
        return examples
    by_row = examples.in_row_order()
    return by_row if by_row.fingerprint == begun else examples


def round_arguments(output_dir: Path, training: dict[str, Any]) -> ContinualArguments:
    """The trainer's arguments, with the hidden folder as their `output_dir`.

    Args:
        output_dir: Where the adapter is to go.
        training: Keyword arguments for `ContinualArguments`.
    """
    args = ContinualArguments(str(work_folder(output_dir, "learning")), **training)
    require(args.hub_model_id or not args.push_to_hub, "push_to_hub needs hub_model_id, the repository to push to")
    require(args.push_to_hub or not args.hub_model_id, "hub_model_id is used only by push_to_hub; set that to true")
    return args


def round_processor(
    processor: Any, parts: list[Examples], bit_depth: int | None, first_round: bool, args: ContinualArguments
) -> Any:
    """The preprocessing to learn with. A first round settles how deep images and large JPEGs are read, for good.

    Args:
        processor: The preprocessing so far.
        parts: The round's images.
        bit_depth: The one that the user chose, if any.
        first_round: Whether nothing was learnt before.
        args: A run that they resume keeps what it began with.
    """
    begun = begun_with(args)
    return round_decoding(processor, parts, bit_depth, first_round, begun["preprocessing"] if begun else None)


def round_size(adapter: Adapter, processor: Any, task: Task, args: ContinualArguments) -> Any:
    """The preprocessing of a first round whose image size was left open. A run that is resumed keeps its size."""
    if begun := begun_with(args):
        return with_size(processor, begun["preprocessing"]["size"]["height"])
    if args.effort == "head":
        return processor
    with adapter.eval_no_grad():
        return with_size(processor, choose_image_size(adapter, processor, task.train))


def round_precision(adapter: Adapter, asked: str | None, args: ContinualArguments) -> str:
    """The precision to learn in: the user's, else that of the round which is resumed, else the adapter's default.

    Args:
        adapter: Before the round.
        asked: The one that the user chose, if any.
        args: From `round_arguments`. Their `bf16` and `fp16` are a choice too.
    """
    if asked in (None, "auto") and (begun := begun_with(args)):
        asked = begun.get("precision", "float32")
    elif asked is None:
        asked = "float32" if args.bf16 or args.fp16 else adapter.config.default_precision
    choose = partial(chosen_precision, str(asked), args.device, adapter.backbone.width)
    return on_main_process(choose)


def hold_back_split(
    examples: Examples, fraction: float, seed: int, min_train_images: int, seen: Collection[bytes] = ()
) -> tuple[Examples, Examples]:
    """Into kept and held. No image that was `seen` is held, and fewer if the rest would be too few to train on."""
    needed = min_train_images if len(examples) >= min_train_images else 0
    groups = held_groups(examples, fraction, seed, MAX_PER_CLASS)
    if seen:
        digests = examples.digests()
        groups = [[group for group in own if not any(digests[index] in seen for index in group)] for own in groups]
    splits = (split_off(examples, [own[:limit] for own in groups]) for limit in range(MAX_PER_CLASS, -1, -1))
    return next((kept, held) for kept, held in splits if len(kept) >= needed)
