"""Old images that the user still has. They train beside a task's own, and show how their classes drift."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require, require_known, shortlist
from nhlora_hf.heads.held_out import SAMPLE_IMAGES
from nhlora_hf.learning.editing import assign_rows
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.index import image_keys, images_with_keys
from nhlora_hf.learning.open_task import TaskSettings
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import LearningState
from nhlora_hf.learning.training_items import TrainingItems
from nhlora_hf.tuner.adapter import Adapter

OLD_FOR_NEW = 0.5  # few old images repeat until an epoch has this many for each new one
MOST_REPEATS = 8


@dataclass
class Rehearsal:
    cache: FeatureCache
    rows: Tensor  # [its classes]: their rows in the head
    indices: Tensor  # the images whose drift is followed
    before: Tensor  # their features before training

    @property
    def sample_rows(self) -> Tensor:
        return self.rows[self.cache.labels[self.indices].to(self.rows.device)]


def check_rehearsal(task: Task, known: list[str]) -> None:
    if task.rehearse is None:
        return
    require(known, "there is nothing to rehearse yet: the adapter knows no class. Learn those images as a first round")
    require_known(task.rehearse.classes, known, "class to rehearse", "; new classes belong in the round's own data")
    replaced = [name for name in task.rehearse.classes if task.replace and name in task.classes]
    require(not replaced, f"replace forgets {shortlist(replaced)}, so they cannot be rehearsed; move those images")


def has_all_images(task: Task, state: LearningState) -> bool:
    """Whether a task rehearses every image that the statistics hold. Those of formats 1 and 2 cannot be recognised."""
    learnt = state.index.digests[state.index.live]
    if not task.rehearse or not 0 < len(learnt) == round(float(state.statistics.counts.sum())):
        return False
    return bool(torch.isin(learnt, image_keys(task.rehearse)).all())


def begin_rehearsal(adapter: Adapter, task: Task, settings: TaskSettings) -> Rehearsal | None:
    """Before the adapter grows, so that `before` is of the features that the stored statistics describe."""
    if not task.rehearse:
        return None
    cache = FeatureCache(adapter, task.rehearse, settings.processor, settings.batch_size, budget=0)
    rows, indices = assign_rows(adapter, cache), cache.balanced_sample(SAMPLE_IMAGES)
    return Rehearsal(cache, rows, indices, encode_sample(adapter, cache, indices).features)


def mix_in(rehearsal: Rehearsal, dataset: TrainingItems, cache: FeatureCache, rows: Tensor) -> Tensor:
    """Add the old images to a task's `dataset`. Returns the head's row for each of its labels: `rows`, then theirs."""
    old = rehearsal.cache
    rows = torch.cat([rows, rehearsal.rows[~torch.isin(rehearsal.rows, rows)]])
    labels = (rehearsal.rows[:, None] == rows).int().argmax(dim=1).cpu()[old.labels].tolist()
    repeats = _repeats(len(cache), len(old))
    dataset.mix_in(cache, old.examples.select([*range(len(old))] * repeats), labels * repeats)
    return rows


def renewal_cache(
    adapter: Adapter, state: LearningState, rehearsal: Rehearsal, cache: FeatureCache, rows: Tensor
) -> tuple[FeatureCache, Tensor]:
    """The task's images, then every learnt one as the index has it, and the head's row for each label."""
    index, old = state.index[state.index.live], rehearsal.cache.examples
    examples = Examples.joined([cache.examples, images_with_keys(old, index.digests)])
    whole = FeatureCache(adapter, examples, cache.processor, cache.batch_size, budget=0)
    used, whole.labels = torch.cat([rows.cpu()[cache.labels], index.rows.long()]).unique(return_inverse=True)
    whole.classes = [adapter.config.row_names[row] for row in used.tolist()]
    return whole, used.to(rows.device)


def training_size(task: Task) -> int:
    """How many images one epoch shows, with the rehearsed ones and their repeats."""
    if not task.rehearse:
        return len(task.train)
    return len(task.train) + len(task.rehearse) * _repeats(len(task.train), len(task.rehearse))


def _repeats(new_images: int, old_images: int) -> int:
    return min(max(round(OLD_FOR_NEW * new_images / old_images), 1), MOST_REPEATS)
