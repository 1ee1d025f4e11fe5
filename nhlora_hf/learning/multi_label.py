"""A task of a multi-label adapter: one pass adds its annotations to each label's sums, and the head is fitted again.

The adapters train only in a first task under `effort: full`. After that, the sums depend on the features as they are.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.data.annotations import UNKNOWN
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.defaults import MAX_LABELS
from nhlora_hf.errors import require, shortlist
from nhlora_hf.heads.base import TRAINING_SCALE
from nhlora_hf.heads.held_out import SAMPLE_IMAGES
from nhlora_hf.heads.multi_label import LabelStatistics, Regressions
from nhlora_hf.learning.editing import refit_head
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.growth import BOOTSTRAP, Decision, Growth, grow
from nhlora_hf.learning.index import ImageIndex, image_keys, images_with_keys, label_keys
from nhlora_hf.learning.objective import RATES
from nhlora_hf.learning.open_task import OpenTask, TaskSettings
from nhlora_hf.learning.sensing import sum_on_cpu, summarise_task
from nhlora_hf.learning.state import LearningState, commit_state, read_state
from nhlora_hf.learning.training_items import (
    FULL_EPOCHS,
    TrainingItems,
    choose_augmentation,
    hard_schedule,
    hidden_states,
)
from nhlora_hf.results import average_precision
from nhlora_hf.tuner.adapter import Adapter

MAX_MOMENTS = 2**29  # numbers, in the second moments of all groups of labels
NO_TRAINING = "a multi-label adapter trains only in a first round, under effort full"


@dataclass(kw_only=True, repr=False)
class MultiLabelTask(OpenTask):
    state: LearningState
    annotations: Tensor  # [images, all labels]: 1, 0 or UNKNOWN
    growths: list[Growth]
    untrained: Tensor | None = None  # the histograms of held-out scores from before training


def held_annotations(index: ImageIndex, keys: Tensor, names: list[str]) -> tuple[Tensor, Tensor]:
    """For each image and label: what the adapter holds, and whether an annotation of it was ever taken out."""
    pairs = keys[:, None] ^ label_keys(names).long()
    live, shown = index.pairs()[index.live], index.pairs()[index.live & (index.slots > 0)]
    held = torch.where(torch.isin(pairs, live), torch.isin(pairs, shown).to(torch.int8), UNKNOWN)
    return held, torch.isin(pairs, index.pairs()[~index.live])


def begin_task(adapter: Adapter, task: Task, settings: TaskSettings) -> MultiLabelTask:
    config, given = adapter.config, task.train.annotated()
    require(
        not (task.replace or task.unlabeled or task.rehearse or task.test),
        "a multi-label round takes labelled images alone; leave out replace, unlabeled and rehearse",
    )
    trains = settings.effort == "full"
    require(not (trains and config.classes), f"{NO_TRAINING}; leave out effort")
    state, new = read_state(adapter), [name for name in given.names if name not in config.classes]
    require(len(config.classes) + len(new) <= MAX_LABELS, f"an adapter holds at most {MAX_LABELS:,} labels")
    always = [
        name for name, column in zip(given.names, given.values.T, strict=True) if name in new and (column != 0).all()
    ]
    require(
        not always,
        f"no image is annotated as being without {shortlist(always)}, so there is nothing to tell it from. Add such "
        "images, with other labels, an empty list or a 0; a blank cell means not annotated",
    )
    adapter.add_classes(new)
    adapter.head.grow(torch.zeros(len(new)))
    state.change_classes(lambda own: torch.cat([own, own.new_zeros(len(new), *own.shape[1:])]))
    annotations = torch.from_numpy(given.of_labels(config.classes))

    # Without training there is one pass, so nothing is worth caching.
    cache = FeatureCache(adapter, task.train, settings.processor, settings.batch_size, budget=0)
    current = MultiLabelTask(
        task=task,
        cache=cache,
        rows=torch.zeros(1, dtype=torch.long, device=adapter.device),
        dataset=TrainingItems(cache, settings.transform),
        head_only=None if trains else NO_TRAINING,
        state=state,
        annotations=annotations,
        growths=[],
    )
    for bank in adapter.banks:
        bank.set_trainable(core=False)
    if trains:
        _prepare_training(adapter, current)
    return current


def _prepare_training(adapter: Adapter, current: MultiLabelTask) -> None:
    config, cache, width = adapter.config, current.cache, adapter.backbone.width
    statistics = LabelStatistics.empty(*adapter.head.weight.shape)
    _learn(adapter, statistics, cache, current.annotations, torch.full_like(current.annotations, UNKNOWN))
    current.untrained = statistics.scores
    if config.augment:
        current.dataset.augment(cache, choose_augmentation(adapter, cache))  # type: ignore[arg-type]
    signals = {"novelty": 0.0, "conflict": 0.0, "rank_budget": config.r, "consolidation": 0.0, "gate": 0.5}
    decision = Decision(BOOTSTRAP, 0, None, config.r, trains_slot=True, trains_core=False, signals=signals)
    sample = FeatureCache(
        adapter,
        cache.examples.select(cache.balanced_sample(config.warmup_images).tolist()),
        cache.processor,
        cache.batch_size,
        0,
    )
    inputs = summarise_task(adapter, sample, current.rows).inputs
    for bank, block, own in zip(adapter.banks, current.state.blocks, inputs, strict=True):
        current.growths.append(growth := grow(bank, block, decision, own))
        growth.add_inputs(own, move_keys=False)
        block.routing = block.routing.new_ones(len(block.routing), 1)
    adapter.sync()

    # The temporary head starts halfway between each label's two mean CLS tokens.
    counts, sums = statistics.counts, statistics.present[:, :width]
    having, without = (
        sums / counts[:, 1:],
        (statistics.moments[statistics.groups.long() - 1, -1, :width] - sums) / counts[:, :1],
    )
    head = nn.Linear(width, len(counts))
    head.weight.data = F.normalize(having - without, dim=1)
    head.bias.data = -(head.weight.data * (having + without) / 2).sum(dim=1)
    current.objective, current.trains, current.rates = head.to(adapter.device), True, RATES
    epochs = max(round(min(config.training_views / len(cache), FULL_EPOCHS)), config.min_epochs)
    current.training_defaults = hard_schedule(epochs, pixels=cache.height * cache.width)


def task_losses(adapter: Adapter, current: MultiLabelTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Binary cross-entropy on the CLS token, over the annotated cells."""
    token = model(hidden=hidden_states(adapter, batch))["token"]
    annotations = current.annotations[batch["indices"].cpu()].to(token.device)
    with torch.autocast(token.device.type, enabled=False):
        logits = TRAINING_SCALE * current.objective(token)
        losses = F.binary_cross_entropy_with_logits(logits, (annotations > 0).float(), reduction="none")
    return {"classification": (losses * (annotations >= 0)).sum(dim=1).mean()}


def end_task(adapter: Adapter, current: MultiLabelTask, entry: dict[str, Any]) -> None:
    state, names, annotations = current.state, adapter.config.classes, current.annotations
    assert state.labels is not None
    for bank in adapter.banks:
        bank.set_trainable(core=False)
    keys = image_keys(current.cache.examples)
    held, _ = held_annotations(state.index, keys, names)
    precisions = _learn(adapter, state.labels, current.cache, annotations, held)
    if current.untrained is not None:  # trained features flatter their own images, and untrained ones understate them
        state.labels.scores = (state.labels.scores + current.untrained) / 2
    refit_head(adapter, state)

    images, rows = ((annotations >= 0) & (annotations != held)).nonzero().unbind(dim=1)
    labels = label_keys(names)[rows]
    replaced = state.index.live & torch.isin(state.index.pairs(), keys[images] ^ labels.long())
    if replaced.any():
        entry["removed"] = dict(Counter(names[row] for row in state.index.rows[replaced].tolist()))
    state.index.mark_gone(replaced, len(state.log))
    state.index.add(keys[images], labels, rows, len(state.log), annotations[images, rows][None])

    entry |= {"indexed": True, "unlabeled": False, "replace": False}
    entry["decisions"] = [growth.decision.record(growth.bank.index) for growth in current.growths]
    augmentation = current.dataset.augmentation
    entry["effort"] = {
        "reason": current.head_only or "effort is full",
        "epochs": current.epochs,
        "augmentation": augmentation and str(augmentation),
    }
    if not current.trains:
        entry["average_precisions"] = {names[row]: round(own, 4) for row, own in precisions.items()}
    if any(weight.dtype == torch.bfloat16 for weight in adapter.backbone.blocks.parameters()):
        entry["bfloat16"] = True
    adapter.advance()
    state.log.append(entry)
    commit_state(adapter, state)


def _learn(
    adapter: Adapter, statistics: LabelStatistics, cache: FeatureCache, given: Tensor, held: Tensor
) -> dict[int, float]:
    """Add what is `given` and not yet `held`. Returns the labels' leave-one-out average precisions."""
    is_new = (given >= 0) & (held < 0)
    shown = torch.where(given >= 0, given - held.clamp_min(0), 0)  # -1 where a label was wrongly said to be there
    chosen = cache.balanced_sample(SAMPLE_IMAGES)
    sums, sample = _sums(adapter, cache, is_new, shown, chosen)
    statistics.add(sums, torch.arange(given.shape[1]))
    scores = Regressions(statistics, adapter.backbone.width, sample).left_out(sample, given[chosen].float())
    statistics.record_scores(scores, given[chosen].masked_fill(~is_new[chosen], UNKNOWN), len(cache) / len(chosen))
    return {
        row: average_precision(truth[truth >= 0].numpy(), own[truth >= 0].numpy())
        for row, (truth, own) in enumerate(zip(given[chosen].T, scores.T, strict=True))
        if (truth == 0).any() and (truth == 1).any() and own.isfinite().all()
    }


def _sums(
    adapter: Adapter, cache: FeatureCache, annotated: Tensor, shown: Tensor, chosen: Tensor
) -> tuple[LabelStatistics, Tensor]:
    """One pass. Also returns the features of the `chosen` images. The masks are [images, labels]."""
    head: Any = adapter.head
    sums = LabelStatistics.empty(*head.weight.shape)
    side, is_used = sums.present.shape[1], annotated.any(dim=0)
    masks, groups = (
        annotated[:, is_used].T.unique(dim=0, return_inverse=True)
        if is_used.any()
        else (annotated.T[:0], shown.new_zeros(0))
    )
    require(
        len(masks) * side**2 <= MAX_MOMENTS,
        f"the labels are annotated on {len(masks)} different sets of images, of at most {MAX_MOMENTS // side**2}; "
        "fill in the blank cells",
    )
    sums.groups[is_used] = groups + 1.0
    moments, present = torch.zeros(len(masks), side, side).double(), sums.present.double()
    sample, places = (
        torch.zeros(len(chosen), side - 1),
        torch.full((len(cache),), -1).index_copy(0, chosen, torch.arange(len(chosen))),
    )
    for batch in cache.batches():
        features, positions = head.reduce(adapter.features(batch)).cpu(), batch.positions.cpu()
        sample[places[positions][places[positions] >= 0]] = features[places[positions] >= 0]
        points = F.pad(features, (0, 1), value=1).double()
        present += shown[positions].double().T @ points
        for total, mask in zip(moments, masks[:, positions], strict=True):
            total.addmm_(points[mask].T, points[mask])
    sums.moments, sums.present = moments.float(), present.float()
    sum_on_cpu(adapter.device, sums.moments, sums.present, sample)
    return sums, sample


def withdraw_labels(
    adapter: Adapter,
    state: LearningState,
    entries: Tensor,
    examples: Examples,
    read: Callable[[Examples], FeatureCache],
) -> dict[str, int]:
    """Take entries of the index out of the sums. `examples` must hold their images."""
    assert state.labels is not None
    gone = state.index[entries]
    keys = gone.digests.unique()
    held, _ = held_annotations(gone, keys, adapter.config.classes)
    sums, _ = _sums(adapter, read(images_with_keys(examples, keys)), held >= 0, held > 0, keys[:0])
    state.labels.add(sums, torch.arange(held.shape[1]), times=-1)
    return mark_labels_removed(adapter, state, entries)


def mark_labels_removed(adapter: Adapter, state: LearningState, entries: Tensor) -> dict[str, int]:
    """Finish their removal. Returns how many images each label lost, with it or without it."""
    assert state.labels is not None
    removed = Counter(adapter.config.classes[row] for row in state.index.rows[entries].tolist())
    state.index.mark_gone(entries, len(state.log))
    state.statistics.counts = state.labels.counts[:, 1].to(adapter.device)
    return dict(removed)
