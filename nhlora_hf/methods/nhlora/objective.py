"""What trains beside the adapter during one task, and the losses that train it all (section 7)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.data.training_items import hidden_states
from nhlora_hf.distributed import gather
from nhlora_hf.heads.base import TRAINING_SCALE
from nhlora_hf.methods import losses
from nhlora_hf.methods.interface import Rate
from nhlora_hf.methods.nhlora.decisions import BOOTSTRAP, FREEZE
from nhlora_hf.methods.nhlora.growth import Growth
from nhlora_hf.methods.nhlora.history import SIGNALS
from nhlora_hf.methods.nhlora.rank_gates import RankGates
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.methods.nhlora.task_state import NHLoraTask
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


def loss_weights(config: NHLoraConfig, growths: list[Growth]) -> dict[str, float]:
    frozen = sum(growth.decision.action == FREEZE for growth in growths) / max(len(growths), 1)
    retention = 1 + (config.strong_retention - 1) * frozen
    weights = {name: getattr(config, f"{name}_weight") for name in TERMS[1:]}
    return weights | {name: weights[name] * retention for name in ("kd", "feature")}


class Objective(nn.Module):
    """The training head's rows, the rank gates and the planner. Checkpoints store them under these names."""

    def __init__(self, config: NHLoraConfig, head: TrainingHead, current: NHLoraTask) -> None:
        super().__init__()
        self.head, self.growths, device = head, current.growths if current.plan else [], head.own.device
        self.rows = nn.Parameter(head.own.clone(), requires_grad=not current.task.unlabeled)
        self.gates = RankGates(self.growths).to(device)
        self.gates.requires_grad_(len(self.gates.logits) > 0 and config.dynamic_rank)
        self.planner = current.state.planner if self.growths else None
        predicts = config.retention == "predictor" and current.teacher is not None
        self.predictor = _correction(self.rows.shape[1]).to(device) if predicts else None

    def logits(self, token: Tensor) -> tuple[Tensor, Tensor]:
        """Of the task's classes, and of all others."""
        return TRAINING_SCALE * token @ F.normalize(self.rows, dim=1).T, TRAINING_SCALE * token @ self.head.others.T

    def release_routers(self) -> list[Tensor]:
        """Undo `steer_routers`. Returns the rank masks that training left."""
        for growth in self.growths:
            growth.bank.routes.steer(None, {})
        return self.gates.masks()


def task_losses(adapter: Adapter, current: NHLoraTask, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each term, unweighted. The batch's labels count within the task."""
    config, objective, hidden = adapter.config, current.objective, hidden_states(adapter, batch)
    terms = dict.fromkeys(TERMS, objective.rows.new_zeros(())) | steer_routers(config, current)
    taught = current.teacher(batch["indices"].to(hidden.device), hidden) if current.teacher else None
    encoding = model(hidden=hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        own, others = objective.logits(encoding["token"])
        logits, labels = own if objective.head.is_local else torch.cat([own, others], dim=1), batch["labels"]
        terms["classification"] = losses.classification(logits, labels.to(own.device), TRAINING_SCALE * config.margin)
        if taught is not None:
            terms["kd"] = losses.distillation(others, objective.logits(taught[0])[1], config.kd_temperature)
            terms["feature"] = _retention(config, objective.predictor, encoding["retained"], taught[1])
        for growth, inputs in zip(current.growths, encoding["pooled"].unbind(dim=1), strict=False):
            if len(growth.bank.ranks) > 1 and growth.bank.routes.learnt:
                terms["balance"] = terms["balance"] + losses.balance(growth.bank.routes.weights(inputs))
    return terms


def steer_routers(config: NHLoraConfig, current: NHLoraTask) -> dict[str, Tensor]:
    """Hand this step's core gates and rank masks to the routers. Returns the losses on the structure, unweighted."""
    if current.plan is None:
        return {}
    with torch.autocast(current.rows.device.type, enabled=False):
        signals, masks = current.plan.signals(current.state), current.objective.gates.masks()
        overlap = signals.new_zeros(())
        for growth, gate, mask in zip(current.growths, signals[:, SIGNALS.index("gate")], masks, strict=True):
            slot, trains_core = growth.decision.slot, growth.decision.trains_core
            growth.bank.routes.steer(gate if trains_core else None, {} if slot is None else {slot: mask})
            if len(growth.bank.ranks) > 1 and slot is not None:
                overlap = overlap + sum(_overlaps(config, growth, slot, mask.detach()))
    novelty, conflict = (signals[:, SIGNALS.index(name)] for name in ("novelty", "conflict"))
    # Times zero and not left out, so that DDP sees a gradient for every weight of the planner.
    growth_term = losses.growth(novelty, conflict) * (current.plan.decisions[0].action != BOOTSTRAP)
    return {"orthogonality": overlap, "rank": losses.rank(masks), "growth": growth_term}


def _overlaps(config: NHLoraConfig, growth: Growth, slot: int, mask: Tensor) -> Iterator[Tensor]:
    for layer, (start, _) in zip(growth.bank.layers, growth.start.slots[slot], strict=True):
        down = layer.slot_A[slot]
        if config.copy_nearest_slot:  # a copy overlaps its source on purpose: count only what is added
            down = torch.cat([(down - start)[: growth.old_ranks], down[growth.old_ranks :]])
        others = torch.cat([other for index, other in enumerate(layer.slot_A) if index != slot])
        yield losses.orthogonality(down * mask[:, None], others)


def _retention(config: NHLoraConfig, predictor: nn.Module | None, student: Tensor, teacher: Tensor) -> Tensor:
    """[B, retention layers, d]."""
    if config.retention == "relations":
        layers = zip(gather(student).unbind(dim=1), gather(teacher).unbind(dim=1), strict=True)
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
