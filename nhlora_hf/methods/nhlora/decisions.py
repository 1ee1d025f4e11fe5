"""From measurements to priors, and from the planner's signals to one action a block (equations 26 to 32)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.methods.nhlora.input_statistics import InputStatistics, novelty
from nhlora_hf.methods.nhlora.state import BlockState
from nhlora_hf.tuner.config import NHLoraConfig

BOOTSTRAP, REUSE, EXPAND = "bootstrap", "reuse_shared", "expand_rank_existing_slot"
OPEN, FREEZE = "open_new_slot", "freeze_old_strong_retention"
ACTIONS = {(False, False): REUSE, (True, False): EXPAND, (True, True): OPEN, (False, True): FREEZE}
# At this slope the planner's one logit moves a threshold by 13%.
SLOPE = 8.0
MAX_PRIOR = 4.0
CLAIM_THRESHOLD = 0.5


@dataclass
class Evidence:
    """What was measured for one block."""

    nearest: int | None
    distance: float
    claimed: float
    gradient_rank: float
    sharing: float

    def priors(self, config: NHLoraConfig) -> Tensor:
        """In logits, in the order of `SIGNALS`."""
        conflict = max(self.distance / config.conflict_threshold, self.claimed / CLAIM_THRESHOLD)
        ratios = torch.tensor([self.distance / config.novelty_threshold, conflict])
        shares = torch.tensor([rank_share(self.gradient_rank, config), self.sharing])
        gate = torch.tensor([1 + self.sharing])
        return torch.cat([SLOPE * ratios.log(), shares.logit(), gate]).clamp(-MAX_PRIOR, MAX_PRIOR)


@dataclass
class Decision:
    action: str
    slot: int | None  # the one that trains
    source: int | None  # the one that a new slot copies
    new_ranks: int
    trains_core: bool
    signals: dict[str, float]

    def record(self, block: int, evidence: Evidence) -> dict[str, Any]:
        """For the log."""
        figures = self.signals | {"distance": evidence.distance, "claimed": evidence.claimed}
        choice = {"block": block, "action": self.action, "slot": self.slot}
        choice |= {"new_ranks": self.new_ranks, "trains_core": self.trains_core}
        return choice | {name: round(figure, 4) for name, figure in figures.items()}


def rank_share(rank: float, config: NHLoraConfig) -> float:
    """The inverse of equation 21."""
    return min(max((rank - config.r_min) / max(config.r_max - config.r_min, 1), 0.0), 1.0)


def sharing(block: BlockState, known: Tensor) -> float:
    """The share of the stored classes' routing that goes to the most used slot."""
    return float(block.routing[known].mean(dim=0).max()) if block.slots and known.any() else 1.0


def gather_evidence(
    block: BlockState, task: InputStatistics, known: Tensor, claimed: float, gradient_rank: float
) -> Evidence:
    distances = [novelty(task, slot) for slot in block.slots]
    nearest = min(range(len(distances)), key=distances.__getitem__, default=None)
    return Evidence(nearest, min(distances, default=0.0), claimed, gradient_rank, sharing(block, known))


def decide(
    config: NHLoraConfig,
    signals: list[float],
    nearest: int | None,
    ranks: list[int],
    outgrown: bool,
    guessed: bool = False,
) -> Decision:
    """`outgrown`: the task is far larger than all that the core has seen, so protecting the core would be wrong.

    `guessed`: its labels are guesses at known classes. However many, they must leave the known images' features alone,
    so a new domain gets a slot of its own, and the core stays.
    """
    novel, conflict, rank, consolidation, gate = signals
    budget = math.floor(config.r_min + (config.r_max - config.r_min) * rank + 0.5) if config.dynamic_rank else config.r
    named = {
        "novelty": novel,
        "conflict": conflict,
        "rank_budget": budget,
        "consolidation": consolidation,
        "gate": gate,
    }
    if nearest is None:
        return Decision(BOOTSTRAP, 0, None, config.r, True, named)

    high = {"always_open": (1, 1), "novelty_only": (novel, novel), "conflict_only": (conflict, conflict)}
    novel, conflict = high.get(config.policy, (novel, conflict))
    action = ACTIONS[novel >= 0.5, conflict >= 0.5 or (guessed and novel >= 0.5)]
    if action == OPEN and (len(ranks) >= config.max_slots or config.policy == "never_open"):
        action = EXPAND
    only_core = action == FREEZE or (action == REUSE and not config.reuse_trains_slot)
    core = only_core or not config.protect_shared_core or ((action == REUSE or outgrown) and not guessed)
    held = ranks[nearest]
    if action == OPEN and config.copy_nearest_slot:
        return Decision(action, len(ranks), nearest, max(budget - held, 0), core, named)
    if action == OPEN:
        return Decision(action, len(ranks), None, budget, core, named)
    if action == EXPAND:
        added = max(int(config.dynamic_rank), budget - held)
        return Decision(action, nearest, None, min(added, config.r_max - held), core, named)
    if action == REUSE and config.reuse_trains_slot:
        # A slot that was merged into the core has no ranks left to train.
        fresh = config.r_min if config.dynamic_rank else config.r
        return Decision(action, nearest, None, 0 if held else fresh, core, named)
    return Decision(action, None, None, 0, core, named)
