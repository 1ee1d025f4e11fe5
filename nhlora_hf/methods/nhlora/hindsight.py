"""What a task shows, once trained, that the planner's signals should have been. The planner learns from it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nhlora_hf.methods.nhlora.decisions import OPEN, rank_share, sharing
from nhlora_hf.methods.nhlora.growth import Growth
from nhlora_hf.methods.nhlora.history import SIGNALS
from nhlora_hf.methods.nhlora.plan import Plan
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.tuner.config import NHLoraConfig

HARMFUL_DRIFT = 0.25  # unexplained drift, over the within-class variance, at which hindsight calls it a conflict


@dataclass
class Hindsight:
    signals: Tensor  # [blocks, signals], or -1 where the task cannot tell
    outcome: Tensor  # [blocks, 2]: slot usage and rank

    def note_drift(self, growths: list[Growth], unexplained: float) -> None:
        """`unexplained` is in units of the within-class variance. It speaks for blocks that trained an old slot."""
        shared = [growth.decision.slot is not None and not growth.opened for growth in growths]
        self.signals[shared, SIGNALS.index("conflict")] = unexplained / (unexplained + HARMFUL_DRIFT)


def review_plan(config: NHLoraConfig, plan: Plan, growths: list[Growth], usage: list[Tensor]) -> Hindsight:
    """Call it before consolidation, while slots still have the numbers that the plan gave them."""
    hindsight = Hindsight(torch.full_like(plan.priors, -1.0), plan.priors.new_zeros(len(growths), 2))
    for row, outcome, growth, used in zip(hindsight.signals, hindsight.outcome, growths, usage, strict=True):
        slot = growth.decision.slot
        row[SIGNALS.index("consolidation")] = sharing(growth.block, plan.known)
        if growth.learnt_rank is not None:
            row[SIGNALS.index("rank")] = rank_share(growth.learnt_rank, config)
        if growth.decision.action == OPEN and plan.known.any():
            told_apart = used[slot] - growth.block.routing[plan.known, slot].mean()
            row[SIGNALS.index("novelty")] = told_apart.clamp_min(0)
        outcome[0], outcome[1] = used.max(), sum(growth.bank.ranks) / (config.max_slots * config.r_max)
    return hindsight


def teach_planner(state: LearningState, plan: Plan, hindsight: Hindsight) -> None:
    state.history = state.history.extended(
        plan.description, hindsight.outcome.flatten(), plan.priors, hindsight.signals
    )
    state.planner.learn_from(state.history)
