"""The `Plan` for a task, and the interface of the planners that make one."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from nhlora_hf.data.streams import Task
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.growth import Decision, Growth
from nhlora_hf.learning.sensing import TaskSummary
from nhlora_hf.learning.state import LearningState
from nhlora_hf.tuner.adapter import Adapter


@dataclass
class Sensed:
    """What a planner is told of a task."""

    task: Task
    cache: FeatureCache
    summary: TaskSummary  # from one pass with the adapter as it stands
    rows: Tensor  # [task classes]: their rows in the head
    others: Tensor  # [rows]: true for the old classes that the task does not have
    full_effort: bool  # the user asked for training, whatever the images show
    veto: str | None  # why the adapters must not train
    has_all_images: bool  # whether the task rehearses every image that was learnt
    frozen: str | None = None  # why no feature may change, which still allows a query slot


class Structure:
    """The cores' gates and the slots' ranks while a task trains. This class keeps them as they were planned.

    A planner that learns them during training, and learns from the outcome, gives its plan a subclass.
    """

    def __init__(self, growths: list[Growth]) -> None:
        self.growths = growths

    def modules(self) -> dict[str, nn.Module]:
        """What trains beside the adapters. Checkpoints store it under these names."""
        return {}

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        """Called once, with the task's optimizer."""

    def step(self) -> dict[str, Tensor]:
        """Set the gates and ranks for a training step. Returns the unweighted losses on them."""
        return {}

    def final(self) -> list[tuple[Tensor, Tensor]]:
        """For each block after training: the core's gate, and a mask of the slot's ranks that are kept."""
        gates = [growth.bank.routes.gate for growth in self.growths]
        return [(gate, gate.new_ones(growth.rank)) for gate, growth in zip(gates, self.growths, strict=True)]

    def observe_usage(self, usage: list[Tensor]) -> None:
        """Each block's share of the task's images by slot, before consolidation renumbers the slots."""

    def observe_drift(self, unexplained: float | None) -> None:
        """The drift that compensation left, over the variance within classes. None if there was no old class."""


@dataclass
class Plan:
    """What to grow and how to train. Nothing after planning knows which planner made it."""

    reason: str
    decisions: list[Decision] = field(default_factory=list)  # one for each adapted block, or none at all
    schedule: dict[str, float] = field(default_factory=dict)  # training arguments, for those that the user did not set
    augments: bool = False
    views: int = 0  # how many augmented views join the head's covariance
    patch_losses: bool = False  # where the images are augmented
    adds_query: bool = False  # a query slot, which trains after the adapters
    renews: bool = False  # all statistics are taken afresh from the rehearsed images, and nothing is damped
    retention: float = 0.0  # multiplies the losses that hold old classes in place
    trust: float = 1.0  # the share of its change that the task may keep
    structure: Callable[[list[Growth]], Structure] = Structure
    figures: dict[str, float] = field(default_factory=dict)  # for the log

    @property
    def trains(self) -> bool:
        return any(decision.trains for decision in self.decisions)

    def record(self) -> dict[str, Any]:
        """For the log: the reason, and the usual action and mean signals over the blocks."""
        decisions = [decision for decision in self.decisions if decision.trains] or self.decisions
        record: dict[str, Any] = {"reason": self.reason}
        figures = dict(self.figures)
        if decisions:
            record["action"] = Counter(decision.action for decision in decisions).most_common(1)[0][0]
            for name in ("novelty", "conflict"):
                figures[name] = fmean(decision.signals[name] for decision in decisions)
        return record | {name: round(figure, 4) for name, figure in figures.items()}


class Planner(ABC):
    """Made anew for each task. Whatever it keeps between tasks goes in `state.planner`."""

    def __init__(self, adapter: Adapter, state: LearningState) -> None:
        self.adapter = adapter
        self.config = adapter.config
        self.state = state

    def may_add_query(self) -> bool:
        """Whether a plan can ask for a query slot, so that sensing must keep the patch tokens."""
        return False

    @abstractmethod
    def plan(self, sensed: Sensed) -> Plan:
        """Every process must get the same plan."""
