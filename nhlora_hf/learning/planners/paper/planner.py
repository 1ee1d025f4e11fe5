"""The paper's planner: from measurements to priors, and from the network's signals to one action for each block."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nhlora_hf.devices import off_mps
from nhlora_hf.distributed import on_main_process, sum_over_processes
from nhlora_hf.heads.base import TRAINING_SCALE
from nhlora_hf.heads.calibration import QUANTILES
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.growth import BOOTSTRAP, EXPAND, FREEZE, OPEN, REUSE, Decision, trust
from nhlora_hf.learning.lowrank import effective_rank
from nhlora_hf.learning.objective import training_head
from nhlora_hf.learning.plan import Plan, Planner, Sensed
from nhlora_hf.learning.planners.paper.network import LearntStructure, Memory, rank_share, sharing
from nhlora_hf.learning.sensing import Sample
from nhlora_hf.learning.state import LearningState
from nhlora_hf.learning.training_items import FULL_EPOCHS, hard_schedule
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.layer import fresh_down

# By whether novelty and conflict are high (equations 26 to 31).
ACTIONS = {(False, False): REUSE, (True, False): EXPAND, (True, True): OPEN, (False, True): FREEZE}
SLOPE = 8.0  # at which the network's one logit moves a threshold by 13%
MAX_PRIOR = 4.0
CLAIM_THRESHOLD = 0.5


class PaperPlanner(Planner):
    def __init__(self, adapter: Adapter, state: LearningState) -> None:
        super().__init__(adapter, state)
        self.memory = Memory.read(state.planner, len(adapter.banks), adapter.device)

    def plan(self, sensed: Sensed) -> Plan:
        adapter, config, state = self.adapter, self.config, self.state
        if sensed.veto:
            return Plan(sensed.veto)
        if config.train_tasks == "none" or (config.train_tasks == "first" and state.blocks[0].slots):
            return Plan(f"train_tasks is {config.train_tasks}")

        unlabeled = sensed.task.unlabeled
        head = training_head(
            adapter, state, sensed.summary.classes.statistics.means, sensed.rows, sensed.others, unlabeled
        )
        warm = warm_up(adapter, sensed.cache, head.contrasted())
        known = state.statistics.counts > 0
        claimed = 0.0 if unlabeled else claimed_share(adapter, state, warm.sample, sensed.rows)
        nearest = [block.nearest_slot(own) for block, own in zip(state.blocks, sensed.summary.inputs, strict=True)]
        blocks = zip(nearest, warm.gradient_ranks, state.blocks, strict=True)
        priors = torch.stack(
            [prior(config, distance, claimed, rank, sharing(block, known)) for (_, distance), rank, block in blocks]
        ).to(adapter.device)
        tokens = warm.sample.features[:, : adapter.backbone.width]
        moments = tokens.mean(dim=0), tokens.var(dim=0, correction=0)
        description = self.memory.history.task_state(*moments, warm.gradient_norms, warm.entropy)

        def decide_all() -> list[Decision]:
            guessed = unlabeled and bool(config.classes)
            decisions = []
            for position, signals in enumerate(self.memory.signals(description, priors).tolist()):
                slot, distance = nearest[position]
                outgrown = sensed.summary.inputs[position].images > 2 * state.blocks[position].core_images
                decision = decide(config, signals, slot, adapter.banks[position].ranks, outgrown, guessed)
                decision.signals |= {"distance": distance, "claimed": claimed}
                decisions.append(decision)
            return decisions

        decisions = on_main_process(decide_all)  # so that rounding cannot make processes grow apart
        frozen_share = sum(decision.action == FREEZE for decision in decisions) / len(decisions)
        return Plan(
            "the paper's planner decides for each block",
            decisions,
            schedule=hard_schedule(FULL_EPOCHS) if sensed.full_effort else {},
            augments=sensed.full_effort,
            retention=1 + (config.strong_retention - 1) * frozen_share if known.any() else 0.0,
            trust=trust(len(sensed.rows), warm.error_rate),
            structure=partial(LearntStructure, config, state, self.memory, description, priors),
        )


def prior(config: NHLoraConfig, distance: float, claimed: float, gradient_rank: float, shared: float) -> Tensor:
    """One block's signals as measured, in logits and in the order of `SIGNALS`. The network corrects them."""
    conflict = max(distance / config.conflict_threshold, claimed / CLAIM_THRESHOLD)
    ratios = torch.tensor([distance / config.novelty_threshold, conflict])
    shares = torch.tensor([rank_share(gradient_rank, config), shared])
    gate = torch.tensor([1 + shared])
    return torch.cat([SLOPE * ratios.log(), shares.logit(), gate]).clamp(-MAX_PRIOR, MAX_PRIOR)


def decide(
    config: NHLoraConfig,
    signals: list[float],
    nearest: int | None,
    ranks: list[int],
    outgrown: bool,
    guessed: bool = False,
) -> Decision:
    """One block's action (equations 21 and 26 to 32).

    Args:
        config: The adapter's.
        signals: In the order of `SIGNALS`.
        nearest: The slot whose inputs are most like the task's.
        ranks: Of the block's slots.
        outgrown: The task is far larger than all that the core has seen, so protecting the core would be wrong.
        guessed: The labels are guesses. They must not move the known images' features, so the core stays as it is.
    """
    novel, conflict, rank, consolidation, gate = signals
    budget = math.floor(config.r_min + (config.r_max - config.r_min) * rank + 0.5) if config.dynamic_rank else config.r
    named = {"novelty": novel, "conflict": conflict, "rank_budget": budget}
    named |= {"consolidation": consolidation, "gate": gate}
    if nearest is None:
        return Decision(BOOTSTRAP, 0, None, config.r, True, True, named)

    overruled = {"always_open": (1, 1), "novelty_only": (novel, novel), "conflict_only": (conflict, conflict)}
    novel, conflict = overruled.get(config.policy, (novel, conflict))
    action = ACTIONS[novel >= 0.5, conflict >= 0.5 or (guessed and novel >= 0.5)]
    if action == OPEN and (len(ranks) >= config.max_slots or config.policy == "never_open"):
        action = EXPAND
    if action == FREEZE or (action == REUSE and not config.reuse_trains_slot):
        return Decision(action, None, None, 0, False, True, named)

    core = not config.protect_shared_core or ((action == REUSE or outgrown) and not guessed)
    held = ranks[nearest]
    if action == OPEN and config.copy_nearest_slot:
        return Decision(action, len(ranks), nearest, max(budget - held, 0), True, core, named)
    if action == OPEN:
        return Decision(action, len(ranks), None, budget, True, core, named)
    if action == EXPAND:
        added = max(1 if config.dynamic_rank else 0, budget - held)
        return Decision(action, nearest, None, min(added, config.r_max - held), True, core, named)
    # A slot that was merged into the core has no ranks left to train.
    fresh = config.r_min if config.dynamic_rank else config.r
    return Decision(action, nearest, None, 0 if held else fresh, True, core, named)


@dataclass
class WarmUp:
    sample: Sample
    gradient_norms: Tensor  # [blocks]
    gradient_ranks: list[float]
    entropy: float  # as a share of the most possible
    error_rate: float  # of the temporary head


def warm_up(adapter: Adapter, cache: FeatureCache, rows: Tensor) -> WarmUp:
    """Sketch each layer's weight gradient under a temporary head (equations 1 to 9).

    `rows` start with the task's classes.

    A zero update Z Ω added to a layer has the gradient G Ωᵀ: a random projection of the full G.
    """
    indices = cache.balanced_sample(adapter.config.warmup_images)
    sample, entropy = Sample.blank(adapter, cache, indices), torch.zeros((), device=adapter.device)
    layers, rank = [layer for bank in adapter.banks for layer in bank.layers], 2 * adapter.config.r_max
    probes = [layer.shared_B.new_zeros(len(layer.shared_B), rank).requires_grad_() for layer in layers]
    sketches = [torch.zeros_like(probe) for probe in probes]
    hooks = [
        layer.register_forward_hook(partial(_probe, fresh_down(rank, layer.shared_A.shape[1]).to(probe), probe))
        for layer, probe in zip(layers, probes, strict=True)
    ]
    try:
        for batch in cache.batches(indices):
            with torch.enable_grad():
                encoding = adapter.encode(batch.hidden)
                logits = TRAINING_SCALE * encoding.token @ rows.T
                loss = F.cross_entropy(logits, batch.labels, reduction="sum") / len(indices)
            for sketch, gradient in zip(sketches, torch.autograd.grad(loss, probes), strict=True):
                sketch += gradient
            entropy += torch.special.entr(logits.softmax(dim=1)).sum()
            sample.features[batch.positions] = adapter.features(batch, encoding)
            sample.pooled[batch.positions] = encoding.pooled
    finally:
        for hook in hooks:
            hook.remove()
    sum_over_processes(sample.features, sample.pooled, entropy, *sketches)
    sketches = [off_mps(sketch) for sketch in sketches]
    measures = torch.tensor([[s.square().sum(), effective_rank(torch.linalg.svdvals(s))] for s in sketches])
    energy, ranks = measures.reshape(len(adapter.banks), -1, 2).mean(dim=1).unbind(dim=1)
    most = len(indices) * torch.tensor(len(rows)).log()
    wrong = (sample.features[:, : adapter.backbone.width] @ rows.T).argmax(dim=1) != sample.labels
    norms = energy.sqrt().to(adapter.device)
    return WarmUp(sample, norms, ranks.tolist(), float(entropy) / float(most), float(wrong.float().mean()))


def claimed_share(adapter: Adapter, state: LearningState, sample: Sample, rows: Tensor) -> float:
    """The share of new classes' images that another class claims as surely as its own median image."""
    confidence = state.confidence
    rivals = (confidence.images > 0).index_fill(0, rows, False)
    features = sample.features[state.statistics.counts[rows[sample.labels]] == 0]
    if not len(features) or rivals.sum() < 3:  # with fewer, centring makes a class claim half of everything
        return 0.0
    scores, best = adapter.head.cosines(features)[:, rivals].max(dim=1)
    medians = (confidence.quantiles[:, QUANTILES // 2] * confidence.expected)[rivals]
    return float((scores >= medians[best]).float().mean())


def _probe(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    return outputs + F.linear(F.linear(inputs[0].to(down.dtype), down), up)
