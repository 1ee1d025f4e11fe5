"""The order of a `Method`'s task: make room for its classes, let it train, then teach its heads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.bench.heads import RandomCosineHead, TaskHead, TrainedTask
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.errors import require
from nhlora_hf.heads.drift import Drift
from nhlora_hf.heads.features import Batch, join_features
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.interface import NO_EFFORT
from nhlora_hf.learning.open_task import OpenTask, TaskSettings
from nhlora_hf.learning.sensing import collect_classes
from nhlora_hf.learning.training_items import TrainingItems

if TYPE_CHECKING:
    from nhlora_hf.bench.method import Method

NO_REHEARSAL = "rehearsal is for NH-LoRA; leave it out. Of the other methods, er keeps old images by itself"


@dataclass(kw_only=True, repr=False)
class MethodTask(OpenTask):
    known: Tensor  # [task classes]: which an earlier task taught
    tokens_before: Tensor | None  # [images, d], where the stored statistics must follow the drift


def admit_task(method: "Method", task: Task, settings: TaskSettings) -> MethodTask:
    require(not task.replace, "only NH-LoRA can replace what it knows of a class")
    require(not task.unlabeled, "only NH-LoRA can learn a task that is marked unlabeled")
    require(settings.effort == "auto", NO_EFFORT)
    require(task.rehearse is None, NO_REHEARSAL)
    if not method.log:
        method.reset()  # so that the run's seed, and not what came before it, decides its result
    cache, held = settings.cache(method, task.train), len(method.classes)
    before = _tokens(method, cache) if method.drifts and method.calibrated is not None and method.log else None
    rows, dataset = method.admit(task.classes), TrainingItems(cache, settings.transform)
    return MethodTask(task=task, cache=cache, rows=rows, dataset=dataset, known=rows < held, tokens_before=before)


def unfreeze(current: OpenTask, weights: list[nn.Parameter]) -> None:
    current.trains, current.head_only = bool(weights), None if weights else "the method trains nothing on this task"
    for weight in weights:
        weight.requires_grad_()


def task_head(method: "Method", current: MethodTask) -> TaskHead:
    weight = torch.zeros(len(current.rows), method.width, device=method.device)
    if not method.imprinted:
        head: TaskHead = RandomCosineHead(len(weight), method.width).to(method.device)
    elif method.cosine:
        tokens = _tokens(method, current.cache) if current.tokens_before is None else current.tokens_before
        sums = weight.index_add(0, current.cache.labels.to(method.device), F.normalize(tokens, dim=1))
        head = TaskHead(F.normalize(sums, dim=1), None)
    else:
        head = TaskHead(weight, weight.new_zeros(len(weight)))
    if method.head is not None:
        method.head.prepare(head, current.rows, current.known)
    return head


def update_heads(method: "Method", current: MethodTask) -> None:
    """One pass over the task serves both."""
    cache, before, calibrated = current.cache, current.tokens_before, method.calibrated
    if calibrated is None:
        tokens = _tokens(method, cache) if method.head is not None and method.head.reads_tokens else torch.zeros(0)
    else:
        tokens = torch.zeros(len(cache), method.width, device=method.device)
        drift = None if before is None else Drift(calibrated.statistics, method.width)

        def features_of(batch: Batch) -> Tensor:
            tokens[batch.positions] = method.token(method.unpack(batch.hidden)).float()
            token = F.normalize(tokens[batch.positions], dim=1)
            if drift is not None and before is not None:
                drift.add(join_features(F.normalize(before[batch.positions], dim=1), [batch.patches]), token)
            return join_features(token, [batch.patches])

        new = collect_classes(cache, current.rows, calibrated.cosine.settings.features, features_of)
        sum_over_processes(tokens)
        if drift is not None:
            drift.compensate(torch.ones_like(calibrated.statistics.counts))
        calibrated.learn(new)
    if method.head is not None:
        method.head.learn(TrainedTask(current.rows, cache.labels.to(method.device), tokens, current.objective))


def _tokens(method: "Method", cache: FeatureCache) -> Tensor:
    tokens = torch.zeros(len(cache), method.width, device=method.device)
    for batch in cache.batches():
        tokens[batch.positions] = method.token(method.unpack(batch.hidden)).float()
    sum_over_processes(tokens)
    return tokens
