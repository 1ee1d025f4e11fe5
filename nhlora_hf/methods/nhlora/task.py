"""The order of a task, in two functions. The adapter's stored state changes only in the last line of `end_task`.

begin_task   sense, plan, grow
             (the optimizer's steps, on `objective.task_losses`)
end_task     damp, consolidate, follow the drift, calibrate
"""

from typing import Any

import torch

from nhlora_hf.data.feature_cache import FeatureCache
from nhlora_hf.data.streams import Task
from nhlora_hf.data.training_items import TrainingItems
from nhlora_hf.errors import require
from nhlora_hf.heads.drift import Drift
from nhlora_hf.methods.interface import TaskSettings
from nhlora_hf.methods.nhlora.consolidation import consolidate
from nhlora_hf.methods.nhlora.editing import admit_classes, assign_rows
from nhlora_hf.methods.nhlora.growth import grow, trust
from nhlora_hf.methods.nhlora.hindsight import review_plan, teach_planner
from nhlora_hf.methods.nhlora.history import SIGNALS
from nhlora_hf.methods.nhlora.objective import RATES, Objective, loss_weights, training_head
from nhlora_hf.methods.nhlora.plan import make_plan
from nhlora_hf.methods.nhlora.recording import HEAD_EFFORT, record_inputs, record_task, slot_records, store_classes
from nhlora_hf.methods.nhlora.sensing import encode_sample, summarise_task, warm_up
from nhlora_hf.methods.nhlora.state import LearningState, commit_state, read_state
from nhlora_hf.methods.nhlora.task_state import NHLoraTask, Teacher
from nhlora_hf.methods.nhlora.unlabeled import discount_shift, guess_rows
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.config import NHLoraConfig


def begin_task(adapter: Adapter, task: Task, settings: TaskSettings) -> NHLoraTask:
    config, cache = adapter.config, settings.cache(adapter, task.train)
    state = read_state(adapter)
    if not config.task_index:
        for bank in adapter.banks:
            bank.redraw()

    rows = guess_rows(adapter, cache) if task.unlabeled else admit_classes(adapter, state, task, cache)
    others = (state.statistics.counts > 0).index_fill(0, rows if config.classes else rows[:0], False)
    too_little = _why_too_little(config, len(cache), len(rows) + int(others.sum())) if config.classes else None
    head_only = HEAD_EFFORT if settings.effort == "head" else _why_not_allowed(config, state) or too_little
    require(
        not (task.unlabeled and head_only), f"cannot learn without labels, as the adapter would not train: {head_only}"
    )
    dataset = TrainingItems(cache, settings.transform)
    current = NHLoraTask(task=task, cache=cache, rows=rows, dataset=dataset, head_only=head_only, state=state)
    if head_only:
        for bank in adapter.banks:
            bank.let_learn(core=False)
    if too_little or head_only == HEAD_EFFORT or (head_only and not adapter.head.trains_rows):
        adapter.head.grow(state.statistics.means[len(adapter.head.weight) :])
        return current

    # Sense.
    retains = not head_only and bool(state.statistics.counts.any())
    summary = summarise_task(adapter, cache, keep_outputs=retains and cache.kept is not None)
    if not task.unlabeled:
        adapter.head.grow(summary.class_means[rows >= len(adapter.head.weight)])
    head = training_head(adapter, state, summary, rows, others, task.unlabeled)
    if retains:
        current.teacher = Teacher(adapter.teacher() if summary.outputs is None else summary.outputs)

    # Plan and grow.
    if not head_only:
        warm = warm_up(adapter, cache, head.contrasted())
        current.plan = plan = make_plan(adapter, state, summary, warm, rows, task.unlabeled)
        blocks = zip(adapter.banks, state.blocks, plan.decisions, summary.inputs, strict=True)
        current.growths = [grow(*block) for block in blocks]
        adapter.sync()

    current.trains, current.rates, current.loss_weights = True, RATES, loss_weights(config, current.growths)
    current.objective = Objective(config, head, current)
    current.optimizer_hooks.append(current.objective.gates.guard)
    return current


def end_task(adapter: Adapter, current: NHLoraTask, entry: dict[str, Any]) -> None:
    config, state, plan, cache = adapter.config, current.state, current.plan, current.cache
    if plan is None:
        new, routing = record_task(adapter, cache, current.rows)
    else:
        # Damp: keep a share of each change, and only the ranks that stayed on.
        trusted = trust(len(cache.classes), plan.warm_up.error_rate)
        labelled = int(state.statistics.counts.sum())
        images = min(len(cache), labelled) if current.task.unlabeled and labelled else len(cache)
        gates = plan.signals(state)[:, SIGNALS.index("gate")]
        for growth, gate, mask in zip(current.growths, gates, current.objective.release_routers(), strict=True):
            growth.settle(gate, mask, images, config, trusted)
        indices = cache.balanced_sample(config.warmup_images)
        usage = record_inputs(current.growths, plan, encode_sample(adapter, cache, indices))
        exposures = [growth.exposure() for growth in current.growths]
        hindsight = review_plan(config, plan, current.growths, usage)

        # Consolidate.
        if config.consolidation:
            entry["consolidation"] = consolidate(adapter, current, usage, exposures, indices)

        # Follow the drift: move the old classes' statistics as this task's features moved.
        drift = None if current.teacher is None else Drift(state.statistics, adapter.backbone.width)
        new, routing = record_task(adapter, cache, current.rows, current.teacher, drift)
        if drift is not None:
            left = drift.compensate(torch.stack(exposures).mean(dim=0) * config.drift_compensation)
            variance = float(new.statistics.scatter.diagonal()[: adapter.backbone.width].sum())
            hindsight.note_drift(current.growths, left / max(variance, 1e-6))
        teach_planner(state, plan, hindsight)
        entry["decisions"] = plan.records(current.growths)

    # Calibrate.
    if current.task.unlabeled:
        discount_shift(adapter, state, new)
    else:
        store_classes(
            adapter, state, new, routing, current.head_only, current.objective.rows if current.trains else None
        )
    adapter.advance()
    state.log.append(entry | {"unlabeled": current.task.unlabeled, "replace": current.task.replace})
    state.log[-1]["slots"] = slot_records(adapter, state, new, routing)
    commit_state(adapter, state)


def absorb(adapter: Adapter, cache: FeatureCache, note: dict[str, Any]) -> None:
    """Add more images of the last task's classes to the head, without training. `note` joins its log entry."""
    state = read_state(adapter)
    store_classes(adapter, state, *record_task(adapter, cache, assign_rows(adapter, cache)), state.log[-1]["head_only"])
    state.log[-1] = state.log[-1] | note | {"images": state.log[-1]["images"] + len(cache)}
    commit_state(adapter, state)


def _why_too_little(config: NHLoraConfig, images: int, classes: int) -> str | None:
    if images < config.min_train_images:
        return f"fewer than {config.min_train_images} images"
    return None if classes > 1 else "one class, and none to contrast it with"


def _why_not_allowed(config: NHLoraConfig, state: LearningState) -> str | None:
    if config.train_tasks == "none" or (config.train_tasks == "first" and state.blocks[0].slots):
        return f"train_tasks is {config.train_tasks}"
    return None
