"""The steps of every task, under either planner.

begin_task   sense, plan, grow
             train (the optimizer's steps, on `objective.task_losses`)
end_task     consolidate, add a query slot and augmented views, update the class statistics, fit the head

A query slot is a learnt attention over the patches, whose output the head reads too.
The continual state changes only in the last line of `end_task`. If a step fails, `boundaries.py` restores the weights.
"""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import rank, world_size
from nhlora_hf.errors import require
from nhlora_hf.heads.calibration import Confidence, update_head
from nhlora_hf.heads.drift import Drift
from nhlora_hf.heads.held_out import HeldOut
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.consolidation import merge_and_prune
from nhlora_hf.learning.editing import admit_classes, assign_rows, fit_normal_class, split_classes
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.growth import Growth, grow
from nhlora_hf.learning.index import image_keys, label_keys
from nhlora_hf.learning.objective import (
    RATES,
    NHLoraTask,
    Objective,
    Teacher,
    loss_weights,
    patch_losses,
    training_head,
)
from nhlora_hf.learning.open_task import TaskSettings
from nhlora_hf.learning.plan import Sensed
from nhlora_hf.learning.planners import PLANNERS
from nhlora_hf.learning.query_slots import (
    drop_stale_query_slots,
    fit_query_slots,
    keep_query_slots,
    open_query_slot,
    slot_labels,
)
from nhlora_hf.learning.rehearsal import begin_rehearsal, check_rehearsal, has_all_images, mix_in, renewal_cache
from nhlora_hf.learning.removal import withdraw_relabelled
from nhlora_hf.learning.sensing import TaskSummary, encode_sample, summarise_task
from nhlora_hf.learning.state import LearningState, commit_state, read_state
from nhlora_hf.learning.training_items import TrainingItems, choose_augmentation
from nhlora_hf.learning.unlabeled import discount_shift, guess_rows
from nhlora_hf.learning.views import add_views
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import SlotsRecord

HEAD_EFFORT = "effort is head"


def begin_task(adapter: Any, task: Task, settings: TaskSettings) -> NHLoraTask:
    """Measure the task, plan it, and add the slots and ranks that the plan asks for. `adapter` is an `NHLora`."""
    config = adapter.config
    state = read_state(adapter)
    planner = PLANNERS[config.planner](adapter, state)
    if not config.task_index:
        for bank in adapter.banks:
            bank.redraw()

    # Sense: one pass over the images, with the adapter as it stands.
    sensed, changes = _admit_and_measure(adapter, state, task, settings, planner.may_add_query())
    cache, summary = sensed.cache, sensed.summary

    # Plan: an action and a rank for each block, and a training schedule.
    plan = planner.plan(sensed)
    require(
        plan.trains or not task.unlabeled, f"cannot learn without labels, as the adapter would not train: {plan.reason}"
    )

    if plan.trains or not plan.adds_query:  # only a query slot needs them, and training would make them stale
        summary.patches = None

    # Prepare the training images and the teacher, which must see the adapter before it grows.
    dataset = TrainingItems(cache, settings.transform)
    rehearsal = begin_rehearsal(adapter, task, settings) if plan.trains else None
    augmentation = None
    if (plan.augments or plan.views) and config.augment and settings.transform is None:
        augmentation = choose_augmentation(adapter, cache)
    if plan.augments and augmentation:
        dataset.augment(cache, augmentation)
    training_rows = mix_in(rehearsal, dataset, cache, sensed.rows) if rehearsal else sensed.rows
    teacher = None
    if plan.trains and plan.retention:
        images_vary = dataset.augmentation or rehearsal
        teacher = Teacher(adapter.teacher() if images_vary or summary.outputs is None else summary.outputs)

    # Grow: add slots and ranks, and unfreeze what is to train.
    for bank in adapter.banks:
        bank.set_trainable(core=False)
    growths = list(map(grow, adapter.banks, state.blocks, plan.decisions, summary.inputs))
    adapter.sync()

    current = NHLoraTask(
        task=task,
        cache=cache,
        rows=sensed.rows,
        dataset=dataset,
        head_only=None if plan.trains else plan.reason,
        training_defaults=plan.schedule,
        state=state,
        summary=summary,
        plan=plan,
        growths=growths,
        structure=plan.structure(growths),
        teacher=teacher,
        rehearsal=rehearsal,
        augmentation=augmentation,
        changes=changes,
    )
    # A head whose rows are learnt by gradient descent takes steps even if the adapters do not.
    if plan.trains or (adapter.head.trains_rows and not sensed.veto):
        _set_objective(adapter, current, training_rows, sensed.others)
    return current


def end_task(adapter: Adapter, current: NHLoraTask, entry: dict[str, Any]) -> None:
    """Freeze what was trained, bring the class statistics up to date, and fit the head. `entry` joins the log."""
    state, task = current.state, current.task
    before_training = _before_training(adapter, current)

    # Consolidate: drop unused ranks, scale the task's update down by its share of all images, set the keys by which
    # the router chooses slots, then merge and prune slots.
    summary, exposures, entry["consolidation"] = _consolidate(adapter, current)
    cache = current.cache

    # Bring the old classes' statistics up to date: afresh from their images, or else as the features moved.
    if current.plan.renews:
        cache, summary = _renew(adapter, current)
    elif current.plan.trains:
        exposure = torch.stack(exposures).mean(dim=0)  # the share of the change that reaches each class
        current.structure.observe_drift(_follow_drift(adapter, current, summary, exposure))
        drop_stale_query_slots(adapter, state, summary, exposure)

    if current.plan.adds_query:
        open_query_slot(adapter, state, cache, summary)

    # Widen the task's covariance by augmented views, so that the head ignores what cropping and turning change.
    if current.plan.views and current.augmentation:
        turns = current.augmentation.turns
        summary.views = add_views(summary.classes, cache, adapter.features, turns, current.plan.views)

    # Add the task's classes to the statistics, and fit the head to all classes.
    if task.unlabeled:
        discount_shift(adapter, state, summary.classes)
    else:
        trained_rows = current.objective.rows[: len(current.rows)] if current.trains else None
        _add_classes_and_fit_head(adapter, state, summary, current.head_only, trained_rows, before_training)
        if current.plan.renews:
            _index_renewal(state, summary, len(current.cache))
        entry["indexed"] = _index_images(state, current.cache, current.rows, summary, len(state.log))

    if any(weight.dtype == torch.bfloat16 for weight in adapter.backbone.blocks.parameters()):
        entry["bfloat16"] = True
    adapter.advance()
    state.log.append(entry | _record(current) | {"slots": _slot_records(adapter, state, summary)})
    commit_state(adapter, state)


def absorb(adapter: Adapter, cache: FeatureCache, note: dict[str, Any]) -> None:
    """Add more images of the last task's classes to the head, without training. `note` joins its log entry."""
    state = read_state(adapter)
    summary = _summarise(adapter, state, cache, assign_rows(adapter, cache))
    _add_classes_and_fit_head(adapter, state, summary, state.log[-1]["head_only"], None, None)
    _index_images(state, cache, summary.classes.rows, summary, len(state.log) - 1)
    state.log[-1] = state.log[-1] | note | {"images": state.log[-1]["images"] + len(cache)}
    commit_state(adapter, state)


def _admit_and_measure(
    adapter: Adapter, state: LearningState, task: Task, settings: TaskSettings, may_add_query: bool
) -> tuple[Sensed, dict[str, Any]]:
    """Also returns, for the log, which images left a class and which rows were dropped or added."""
    config = adapter.config
    changes = {}
    if not task.unlabeled:
        read = partial(FeatureCache, adapter, processor=settings.processor, batch_size=settings.batch_size, budget=0)
        changes = withdraw_relabelled(adapter, state, task.train, read)
    check_rehearsal(task, config.classes)
    frozen = None
    if config.normal_class is not None:
        frozen = "the model of good images depends on the features as they are"
        require(settings.effort != "full" and not task.unlabeled, f"the adapters cannot train, as {frozen}")
    cache = settings.cache(adapter, task.train)
    rows = guess_rows(adapter, cache) if task.unlabeled else admit_classes(adapter, state, task, cache)

    veto = None
    if settings.effort == "head":
        veto = HEAD_EFFORT
    elif config.classes and len(cache) < config.min_train_images:
        veto = f"fewer than {config.min_train_images} images"
    elif config.classes and len(rows) + _others(adapter, state, rows).sum() < 2:
        veto = "one class, and none to contrast it with"

    may_need_teacher = not veto and bool(state.statistics.counts.any())
    keep_patches = may_add_query and not (veto or task.unlabeled)
    measure = partial(_summarise, adapter, state, cache, keep_outputs=may_need_teacher and cache.kept is not None)
    summary = measure(rows, keep_patches=keep_patches)
    if not task.unlabeled:
        rows, parts = split_classes(adapter, state, cache, summary.classes)
        if parts:
            changes["parts"] = parts
            summary.patches = None  # so that memory never holds two samples
            summary = measure(rows, keep_patches=keep_patches)
        order = rows.argsort()
        adapter.head.grow(summary.classes.statistics.means[order[rows[order] >= len(adapter.head.weight)]])
    others, is_full = _others(adapter, state, rows), settings.effort == "full"
    return Sensed(task, cache, summary, rows, others, is_full, veto, has_all_images(task, state), frozen), changes


def _summarise(adapter: Adapter, state: LearningState, cache: FeatureCache, rows: Tensor, **keep: bool) -> TaskSummary:
    return summarise_task(adapter, cache, rows, slot_labels(state, cache, rows) if state.queries else None, **keep)


def _others(adapter: Adapter, state: LearningState, rows: Tensor) -> Tensor:
    """[rows]: true for the old classes that a task with these `rows` does not have."""
    others = state.statistics.counts > 0
    if adapter.config.classes:  # without any, the rows of an unlabelled task number its clusters
        others[rows] = False
    return others


def _set_objective(adapter: Adapter, current: NHLoraTask, rows: Tensor, others: Tensor) -> None:
    """`rows` are those of the training labels: the task's classes, then those that are only rehearsed."""
    rehearsed = rows[len(current.rows) :]
    means = torch.cat([current.summary.classes.statistics.means, current.state.statistics.means[rehearsed]])
    others = others.index_fill(0, rehearsed, False)
    head = training_head(adapter, current.state, means, rows, others, current.task.unlabeled)
    current.trains = True
    current.rates = RATES
    current.loss_weights = loss_weights(adapter.config, current.plan.retention)
    current.objective = Objective(adapter.config, head, current, patch_losses(adapter, current, means))
    current.optimizer_hooks.append(current.structure.watch)


def _before_training(adapter: Adapter, current: NHLoraTask) -> tuple[ClassStatistics, HeldOut] | None:
    """The statistics and the sample on which to calibrate a task that trained, as its final features flatter it."""
    if not current.plan.trains or current.task.unlabeled or adapter.head.trains_rows:
        return None
    new = current.summary.classes
    statistics = copy.deepcopy(current.state.statistics)
    statistics.merge(new.statistics, new.rows)
    return statistics, new.sample


def _consolidate(adapter: Adapter, current: NHLoraTask) -> tuple[TaskSummary, list[Tensor], list[dict[str, Any]]]:
    """Returns the task as the final adapter sees it, each block's exposure of the old classes, and the log's events."""
    config, plan, growths = adapter.config, current.plan, current.growths
    summary = current.summary
    needs_patches = plan.adds_query and not plan.renews
    if plan.trains:
        images = len(current.cache) + len(current.task.rehearse or ())
        if current.task.unlabeled and config.classes:  # guesses may not outweigh the labelled images
            images = min(images, int(current.state.statistics.counts.sum()))
        for growth, (gate, mask) in zip(growths, current.structure.final(), strict=True):
            if growth.decision.trains:
                growth.damp(gate, mask, images, config, None if plan.renews else plan.trust)
        summary = _summarise(adapter, current.state, current.cache, current.rows, keep_patches=needs_patches)

    # A task that neither trains nor opens a slot moves no key, so it leaves every feature as it was.
    moves_keys = plan.trains or any(growth.opened for growth in growths)
    for growth, inputs in zip(growths, summary.inputs, strict=False):
        growth.add_inputs(inputs, moves_keys)
    if not moves_keys:
        return summary, [], []

    routing_matters = adapter.has_slot_ranks and any(len(growth.bank.ranks) > 1 for growth in growths)
    usage = _routed_usage(adapter, current.cache) if routing_matters else list(map(_own_slot, growths))
    for growth, used in zip(growths, usage, strict=True):
        growth.estimate_old_routing(used)
    exposures = [growth.exposure() for growth in growths]
    current.structure.observe_usage(usage)
    events = merge_and_prune(adapter, current, usage, exposures) if config.consolidation else []

    if routing_matters or any(event["kept"] for event in events):
        summary = _summarise(adapter, current.state, current.cache, current.rows, keep_patches=needs_patches)
    else:
        summary.routing = [used.expand(len(current.rows), -1) for used in usage]
    return summary, exposures, events


def _routed_usage(adapter: Adapter, cache: FeatureCache) -> list[Tensor]:
    """For each block, [slots]: the mean routing of a sample of the task's images."""
    pooled = encode_sample(adapter, cache, cache.balanced_sample(adapter.config.warmup_images)).pooled
    return [bank.routes.weights(own).mean(dim=0) for bank, own in zip(adapter.banks, pooled.unbind(1), strict=True)]


def _own_slot(growth: Growth) -> Tensor:
    """[slots]: the usage where the routing changes no feature."""
    return torch.eye(len(growth.bank.ranks), device=growth.block.routing.device)[growth.decision.slot or 0]


def _renew(adapter: Adapter, current: NHLoraTask) -> tuple[FeatureCache, TaskSummary]:
    """Empty the statistics. Returns the task's images and all old ones, and their summary."""
    state = current.state
    assert current.rehearsal is not None
    keep_query_slots(adapter, state, [])
    cache, rows = renewal_cache(adapter, state, current.rehearsal, current.cache, current.rows)
    classes, features = state.statistics.means.shape
    state.statistics = ClassStatistics.empty(classes, features, adapter.device)
    state.confidence = Confidence.empty(classes, adapter.device)
    return cache, summarise_task(adapter, cache, rows, keep_patches=current.plan.adds_query)


def _follow_drift(adapter: Adapter, current: NHLoraTask, now: TaskSummary, exposure: Tensor) -> float | None:
    """Move the old classes' statistics. Returns the drift left unexplained, in units of the variance within classes."""
    statistics = current.state.statistics
    if not statistics.counts.any():
        return None
    width = adapter.backbone.width
    compensates = adapter.config.drift_compensation
    own = slice(rank(), None, world_size())
    before, after = current.summary.classes.sample, now.classes.sample
    drift = Drift(statistics, width, adapter.adapted_features)
    is_labelled = compensates and not current.task.unlabeled
    drift.add(before.features[own], after.features[own], after.rows[own] if is_labelled else None)
    if old := current.rehearsal:
        drift.add(old.before[own], encode_sample(adapter, old.cache, old.indices).features[own], old.sample_rows[own])
    unexplained = drift.compensate(exposure if compensates else torch.zeros_like(exposure))
    measured = now.classes.statistics
    variance = float(measured.scatter.diagonal()[:width].sum()) * len(after.rows) / float(measured.counts.sum())
    return unexplained / max(variance, 1e-6)


def _record(current: NHLoraTask) -> dict[str, Any]:
    """The plan and the training, for the log."""
    augmentation = current.dataset.augmentation
    record = {
        "decisions": [
            growth.decision.record(growth.bank.index) for growth in current.growths if growth.decision.trains
        ],
        "effort": current.plan.record()
        | {"epochs": current.epochs, "augmentation": augmentation and str(augmentation)},
        "unlabeled": current.task.unlabeled,
        "replace": current.task.replace,
    }
    record |= current.changes | ({"query_slot": True} if current.plan.adds_query else {})
    return record | ({"rehearsed": len(current.rehearsal.cache)} if current.rehearsal else {})


def _add_classes_and_fit_head(
    adapter: Adapter,
    state: LearningState,
    summary: TaskSummary,
    head_only: str | None,
    trained_rows: Tensor | None,
    untrained: tuple[ClassStatistics, HeldOut] | None,
) -> None:
    new = summary.classes
    head, rows, counts = adapter.head, new.rows, new.statistics.counts
    if head.trains_rows:
        untaught = state.statistics.counts[rows] == 0
        head.weight[rows[untaught]] = F.normalize(new.statistics.means[untaught], dim=1)
        if trained_rows is not None:
            head.weight[rows] = F.normalize(trained_rows, dim=1)
    share = (counts / (counts + state.statistics.counts[rows]))[:, None]
    for block, own in zip(state.blocks, summary.routing, strict=True):
        block.routing[rows] = block.routing[rows].lerp(own, share)
    update_head(
        head, state.statistics, state.confidence, new, update_patch_gain=head_only != HEAD_EFFORT, untrained=untrained
    )
    for statistics, seen in zip(state.queries, summary.query_statistics, strict=True):
        statistics.merge(seen, rows)
    fit_query_slots(adapter, state)
    if state.normal and (good := summary.good):
        state.normal.moments = state.normal.moments + good.moments
        state.normal.cross_validate(good.sample, good.images / len(good.sample))
    fit_normal_class(adapter, state)


def _index_images(state: LearningState, cache: FeatureCache, rows: Tensor, summary: TaskSummary, task: int) -> bool:
    """Returns whether the images have digests. `task` is the position in the log of the task that learnt them."""
    if len(digests := image_keys(cache.examples)):
        image_rows = rows.cpu()[cache.labels]
        taken = [torch.isin(image_rows, summary.classes.rows[own.counts > 0].cpu()) for own in summary.query_statistics]
        slots = torch.stack(taken) if taken else torch.zeros(0, len(digests))
        views = None if summary.views is None else summary.views[: len(digests)]
        state.index.add(digests, label_keys(cache.examples.labels), image_rows, task, slots, views)
    return bool(len(digests))


def _index_renewal(state: LearningState, summary: TaskSummary, new_images: int) -> None:
    """Record what the fresh statistics hold of the old images, which follow the new ones in the `summary`."""
    state.index.put_in_slots(len(state.queries))
    state.index.views[state.index.live] = 0 if summary.views is None else summary.views[new_images:]


def _slot_records(adapter: Adapter, state: LearningState, summary: TaskSummary) -> list[SlotsRecord]:
    """For the log: each slot's usage by the task (equation 40), and those that no class uses."""
    records, counts = [], summary.classes.statistics.counts
    for bank, block, own in zip(adapter.banks, state.blocks, summary.routing, strict=True):
        unused = (block.routing <= adapter.config.prune_usage).all(dim=0)
        dead = [] if state.served_unlabeled else unused.nonzero().flatten().tolist()
        usage = [round(share, 4) for share in (counts @ own / counts.sum()).tolist()]
        records.append(SlotsRecord(block=bank.index, ranks=list(bank.ranks), usage=usage, dead=dead))
    return records
