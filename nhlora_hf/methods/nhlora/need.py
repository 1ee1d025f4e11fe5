"""Effort that follows the need: from a task's own images, whether the adapters train, how deep and how long.

Training makes better features, and leaves the statistics of old classes stale. New images say little of how old ones
moved, unless they are many and varied. So the adapters train hard where no old class can suffer, gently on a broad
task, and otherwise the head alone learns.
"""

from collections import Counter
from dataclasses import dataclass
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.streams import Task
from nhlora_hf.heads.collection import NewClasses
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.methods.nhlora.decisions import Evidence, gather_evidence
from nhlora_hf.methods.nhlora.recording import TaskSummary
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.methods.recipe import FULL_EPOCHS
from nhlora_hf.tuner.config import PLANNED_BLOCKS, NHLoraConfig

EASY, HARD = 0.03, 0.10  # shares of confused images: below the first nothing trains, and below the second less
NEW_DOMAIN = 0.7  # the distance from every slot's inputs past which the router can keep a few classes apart
REHEARSED, WITNESSES = 0.8, 5  # a domain trains again if this share of its old classes has this many images each
OUTGROWN = 2  # a task with this many times its domain's old images trains without them
BROAD_CLASSES, BROAD_IMAGES = 8, 256  # from which a task's own drift can speak for that of other classes
VIEWS, LEAST_EPOCHS = 1200, 3  # epochs are cut until they show about this many images


@dataclass
class Need:
    trains: bool
    reason: str
    confused: float  # the share of the task's images
    distance: float  # from the nearest slot's inputs
    is_new_domain: bool
    unseen: bool  # whether training would move old classes that have too few images at hand
    evidence: list[Evidence]  # for each block
    is_light: bool  # fewer blocks train, for fewer epochs
    is_gentle: bool  # and with the trainer's own schedule, on images that do not vary

    def blocks(self, adapted: int) -> int:
        """How many of the last adapted blocks train."""
        return self.trains * (min(adapted, PLANNED_BLOCKS) if self.is_light else adapted)

    def epochs(self, images: int) -> int:
        return max(round(min(VIEWS / images, FULL_EPOCHS) / (1 + self.is_light)), LEAST_EPOCHS)


def measure_need(
    config: NHLoraConfig,
    state: LearningState,
    summary: TaskSummary,
    task: Task,
    width: int,
    forced: bool,
    refusal: str | None,
) -> Need:
    """`forced` trains whatever the images say, and `refusal` is a reason not to train that overrules even that."""
    counts, blocks = state.statistics.counts, zip(state.blocks, summary.inputs, strict=True)
    evidence = [gather_evidence(block, inputs, counts > 0, 0.0, config.r) for block, inputs in blocks]
    # The first block's inputs never change, and the others must agree: each block routes for itself.
    distance = min(evidence[0].distance, median(item.distance for item in evidence))
    confused = confused_share(summary.classes, state.statistics, width)
    has_many_classes = len(task.classes) >= BROAD_CLASSES  # or its classes alone may set it apart
    is_apart = distance > (config.conflict_threshold if has_many_classes else NEW_DOMAIN)
    is_apart &= len(task.classes) > 1 or confused < EASY  # a lone class can be confused only with old ones
    is_new_domain = is_apart and all(len(block.slots) < config.max_slots for block in state.blocks)

    nearest, at_hand = evidence[0].nearest, Counter(task.train.labels + (task.rehearse.labels if task.rehearse else []))
    exposed = (counts > 0) * (1.0 if nearest is None else state.blocks[0].routing[:, nearest]) * (not is_new_domain)
    unseen = exposed * (counts.new_tensor([at_hand[name] for name in config.row_names]) < counts.clamp_max(WITNESSES))
    is_rehearsed = bool(unseen.sum() <= (1 - REHEARSED) * exposed.sum() + 1e-6)

    seen, is_gentle = f"the backbone confuses {confused:.0%} of these images", False
    if refusal or forced:
        trains, reason = not refusal, refusal or "effort is full"
    elif confused < EASY:
        trains, reason = False, f"the backbone confuses under {EASY:.0%} of these images"
    elif not exposed.any():
        trains, reason = True, f"{seen}, and " + ("they are unlike all before" if counts.any() else "no class is old")
    elif is_rehearsed:
        trains, reason = True, f"{seen}, and the old classes have images"
    elif len(task.train) > OUTGROWN * float(exposed @ counts):
        trains, reason = True, f"{seen}, and they far outnumber the old ones"
    elif has_many_classes and len(task.train) >= BROAD_IMAGES:
        trains, reason, is_gentle = True, f"{seen}, and they are varied enough to show how old classes move", True
    else:
        trains, reason = (
            False,
            f"training would move old classes; to let it, rehearse {WITNESSES} images or more of each",
        )
    is_light = is_gentle or (confused < HARD and not forced)
    return Need(trains, reason, confused, distance, is_new_domain, not is_rehearsed, evidence, is_light, is_gentle)


def confused_share(new: NewClasses, stored: ClassStatistics, width: int) -> float:
    """The share of images whose final token is nearer to another class's mean than to that of the rest of their own.

    The head does better, but with few classes it is right too often to show whether the features suit the images.
    """
    tokens, rows = new.sample.features[:, :width], new.sample.rows
    sums = stored.means[:, :width] * stored.counts[:, None]
    sums.index_add_(0, new.rows, new.statistics.means[:, :width] * new.statistics.counts[:, None])
    own: Tensor = (tokens * F.normalize(sums[rows] - tokens, dim=1)).sum(dim=1)
    others = (tokens @ F.normalize(sums, dim=1).T).scatter_(1, rows[:, None], -torch.inf).amax(dim=1)
    return float((others > own).float().mean())
