"""The running task: what trains beside the adapter, and the losses."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.heads.base import TRAINING_SCALE
from nhlora_hf.learning import losses
from nhlora_hf.learning.growth import Growth
from nhlora_hf.learning.losses import PatchLosses
from nhlora_hf.learning.open_task import OpenTask, Rate
from nhlora_hf.learning.plan import Plan, Structure
from nhlora_hf.learning.rehearsal import Rehearsal
from nhlora_hf.learning.sensing import TaskSummary
from nhlora_hf.learning.state import LearningState
from nhlora_hf.learning.training_items import CropAndTurn, hidden_states
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.config import NHLoraConfig

TERMS = ("classification", "kd", "feature", "orthogonality", "rank", "growth", "balance")
# By a part of the parameter's name, relative to the slots'.
RATES = {
    "slot_": Rate(1.0, decays=True),
    "shared_": Rate(0.2, decays=True),
    "gates.": Rate(10.0),
    "planner.": Rate(0.1),
    "router.": Rate(0.5),
    "objective.": Rate(0.5),
}


@dataclass(frozen=True)
class Teacher:
    """The adapter as it was before the task; or, if the images never vary, its outputs [images, 1 + layers, d]."""

    source: Adapter | Tensor

    @torch.no_grad()
    def __call__(self, indices: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The CLS token of the last block, and those of the retention layers."""
        if isinstance(self.source, Tensor):
            outputs = self.source[indices]
            return outputs[:, 0], outputs[:, 1:]
        encoding = self.source.encode(hidden)
        return encoding.token, encoding.retained


@dataclass(kw_only=True, repr=False)
class NHLoraTask(OpenTask):
    """What NH-LoRA holds while a task is open."""

    state: LearningState
    summary: TaskSummary  # from before any training
    plan: Plan
    growths: list[Growth]  # the plan as it was carried out, block by block
    structure: Structure
    teacher: Teacher | None  # where there are old classes to hold
    rehearsal: Rehearsal | None  # where old images train too
    augmentation: CropAndTurn | None  # that the images allow, for training or for the head's views
    changes: dict[str, Any]  # to the rows and to learnt images, for the log


@dataclass
class TrainingHead:
    """The cosine head of the optimizer's steps, on the final token alone."""

    own: Tensor  # [task classes, d]: where their rows start
    others: Tensor  # [other classes, d], which never train
    other_rows: Tensor  # their rows in the adapter's head
    is_local: bool  # whether the cross-entropy covers only the task's own classes

    def contrasted(self) -> Tensor:
        return self.own if self.is_local else torch.cat([self.own, self.others])


def training_head(
    adapter: Adapter, state: LearningState, means: Tensor, rows: Tensor, others: Tensor, unlabeled: bool
) -> TrainingHead:
    """The task's classes are imprinted (equation 8). Guessed ones keep their stored rows: the images must move."""
    width, head = adapter.backbone.width, adapter.head
    stored = F.normalize(head.weight if head.trains_rows else state.statistics.means[:, :width], dim=1)
    own = stored[rows] if unlabeled and len(stored) else F.normalize(means[:, :width], dim=1)
    is_local = adapter.config.task_local_loss and len(rows) > 1 and not unlabeled
    return TrainingHead(own, stored[others], others.nonzero().flatten(), is_local)


def patch_losses(adapter: Adapter, current: NHLoraTask, means: Tensor) -> PatchLosses | None:
    """For training on the head's own features. `means` [training labels, features] are the class means."""
    config, cache, old = adapter.config, current.cache, current.rehearsal
    is_augmented = current.plan.patch_losses and (current.dataset.augmentation or current.dataset.transform)
    if not (is_augmented and adapter.pooling.adapted and (config.patch_weight or config.instance_weight)):
        return None
    before = current.summary.classes.sample.features
    places = _places(cache.balanced_sample(len(before)), len(cache), 0)
    if old:
        repeats = (len(current.dataset) - len(cache)) // len(old.cache)
        places = torch.cat([places, _places(old.indices, len(old.cache), len(before)).repeat(repeats)])
        before = torch.cat([before, old.before])
    means, before = (
        own[:, : adapter.adapted_features].unflatten(1, (-1, adapter.backbone.width)) for own in (means, before)
    )
    return PatchLosses(means, before, places.to(adapter.device))


def _places(sample: Tensor, images: int, first: int) -> Tensor:
    """[images]: each one's place in `sample`, counted from `first`, or -1."""
    return torch.full((images,), -1).index_copy(0, sample, first + torch.arange(len(sample)))


def loss_weights(config: NHLoraConfig, retention: float) -> dict[str, float]:
    weights = {name: getattr(config, f"{name}_weight") for name in (*TERMS[1:], "patch", "instance")}
    return weights | {name: weights[name] * retention for name in ("kd", "feature")}


class Objective(nn.Module):
    """The training head's rows, and whatever else the plan trains. Checkpoints store them under these names."""

    def __init__(
        self, config: NHLoraConfig, head: TrainingHead, current: NHLoraTask, patches: PatchLosses | None
    ) -> None:
        super().__init__()
        self.head = head
        self.patches = patches
        self.rows = nn.Parameter(head.own.clone(), requires_grad=not current.task.unlabeled)
        for name, module in current.structure.modules().items():
            self.add_module(name, module)
        predicts = config.retention == "predictor" and current.teacher is not None
        self.predictor = _correction(self.rows.shape[1]).to(head.own.device) if predicts else None

    def logits(self, token: Tensor) -> tuple[Tensor, Tensor]:
        """Of the task's classes, and of all others."""
        return TRAINING_SCALE * token @ F.normalize(self.rows, dim=1).T, TRAINING_SCALE * token @ self.head.others.T


def task_losses(adapter: Adapter, current: NHLoraTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each term, unweighted. The batch's labels count within the task."""
    config, objective, hidden = adapter.config, current.objective, hidden_states(adapter, batch)
    terms = dict.fromkeys(TERMS, objective.rows.new_zeros(())) | current.structure.step()
    taught = current.teacher(batch["indices"].to(hidden.device), hidden) if current.teacher else None
    encoding = model(hidden=hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        own, others = objective.logits(encoding["token"])
        logits, labels = own if objective.head.is_local else torch.cat([own, others], dim=1), batch["labels"]
        terms["classification"] = losses.classification(logits, labels.to(own.device), TRAINING_SCALE * config.margin)
        if objective.patches is not None:
            pooled = adapter.pooling.pool_adapted(adapter.backbone, encoding["states"], current.cache.height)
            features = torch.cat([encoding["token"][:, None], *pooled], dim=1)
            terms |= objective.patches(features, labels.to(own.device), batch["indices"].to(own.device), config.margin)
        if taught is not None:
            terms["kd"] = losses.distillation(others, objective.logits(taught[0])[1], config.kd_temperature)
            terms["feature"] = _retention(config, objective.predictor, encoding["retained"], taught[1])
        for growth, inputs in zip(current.growths, encoding["pooled"].unbind(dim=1), strict=False):
            if len(growth.bank.ranks) > 1 and growth.bank.routes.learnt:
                terms["balance"] = terms["balance"] + losses.balance(growth.bank.routes.weights(inputs))
    return terms


def _retention(config: NHLoraConfig, predictor: nn.Module | None, student: Tensor, teacher: Tensor) -> Tensor:
    """[B, retention layers, d]."""
    if config.retention == "relations":
        layers = zip(losses.gather(student).unbind(dim=1), losses.gather(teacher).unbind(dim=1), strict=True)
        return torch.stack([losses.relation_distillation(*pair) for pair in layers]).sum()
    if predictor is not None:
        student = F.normalize(student + predictor(student), dim=2)
    return losses.feature_retention(student, teacher)


def _correction(width: int) -> nn.Module:
    """CaSSLe's predictor, less the identity. It starts at zero, since each task gets a new one."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        first, last = nn.Linear(width, width), nn.Linear(width, width, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(first, nn.ReLU(), last)


def training_logits(adapter: Adapter, current: NHLoraTask, pixel_values: Tensor) -> Tensor:
    """[B, classes], under the head that trains."""
    own, others = current.objective.logits(adapter.encode(adapter.frozen_blocks(pixel_values)).token)
    logits = own.new_full((len(own), len(adapter.head.weight)), -torch.inf)
    logits[:, current.rows], logits[:, current.objective.head.other_rows] = own, others
    return adapter.head.by_class(logits)
