"""A task on which the adapters train: from the plan before it to consolidation and hindsight after it."""

from typing import Any

import torch
from torch import Tensor

from nhlora_hf.data.feed import Feed
from nhlora_hf.distributed import on_main_process
from nhlora_hf.plasticity.consolidation import Consolidation
from nhlora_hf.plasticity.growth import Growth, trust
from nhlora_hf.plasticity.history import SIGNALS
from nhlora_hf.plasticity.memory import Memory
from nhlora_hf.plasticity.plan import OPEN, Decision, decide, gather_evidence, rank_share, sharing
from nhlora_hf.plasticity.sensing import Survey, claimed_share, encode_sample, warm_up
from nhlora_hf.tuner.adapter import Adapter

PROBE_IMAGES = 32
HARMFUL_DRIFT = 0.25  # unexplained drift, over the within-class variance, at which hindsight calls it a conflict


class Adaptation:
    def __init__(
        self,
        adapter: Adapter,
        memory: Memory,
        feed: Feed,
        survey: Survey,
        rows: Tensor,
        head_rows: Tensor,
        unlabeled: bool,
    ) -> None:
        """Sense, plan and grow."""
        self.adapter, self.memory, self.feed, self.survey = adapter, memory, feed, survey
        self.known = memory.moments.counts > 0
        self.warm = warm = warm_up(adapter, feed, head_rows)
        self.routing_known = not (unlabeled or memory.served_unlabeled)
        claimed = 0.0 if unlabeled else claimed_share(adapter, memory, warm.sample, rows)
        self.evidence = [
            gather_evidence(block, spread, self.known, claimed, rank)
            for block, spread, rank in zip(memory.blocks, survey.spreads, warm.gradient_ranks, strict=True)
        ]
        tokens = warm.sample.features[:, : adapter.backbone.width]
        mean, variance = tokens.mean(dim=0), tokens.var(dim=0, correction=0)
        self.state = memory.history.task_state(mean, variance, warm.gradient_norms, warm.entropy)
        self.priors = torch.stack([item.priors(adapter.config) for item in self.evidence]).to(adapter.device)
        parts = zip(adapter.banks, memory.blocks, on_main_process(self._plan), survey.spreads, strict=True)
        self.growths = [Growth(*part) for part in parts]
        self.events: list[dict[str, Any]] = []
        adapter.sync()

    def signals(self) -> Tensor:
        """[blocks, signals], with a gradient to the planner."""
        return self.memory.planner.signals(self.state, self.priors, self.memory.history)

    def _plan(self) -> list[Decision]:
        parts = zip(self.signals().tolist(), self.evidence, self.adapter.banks, self.memory.blocks, strict=True)
        return [
            decide(self.adapter.config, signals, evidence.nearest, bank.ranks, len(self.feed) > 2 * block.core_images)
            for signals, evidence, bank, block in parts
        ]

    def settle(self, masks: list[Tensor]) -> Tensor:
        """Harden, damp and consolidate. Returns each stored class's exposure to what was trained."""
        adapter, config = self.adapter, self.adapter.config
        trusted = trust(len(self.feed.classes), self.warm.error_rate)
        for growth, gate, mask in zip(self.growths, self.signals()[:, SIGNALS.index("gate")], masks, strict=True):
            growth.settle(gate, mask, len(self.feed), config, trusted)
        indices = self.feed.balanced_sample(config.warmup_images)
        sample = encode_sample(adapter, self.feed, indices)
        spreads = zip(self.survey.spreads, self.warm.sample.spreads(), sample.spreads(), strict=True)
        usage = [
            growth.record(task.moved(before, after), pooled)
            for growth, (task, before, after), pooled in zip(
                self.growths, spreads, sample.pooled.unbind(1), strict=True
            )
        ]
        self.exposures = [growth.exposure() for growth in self.growths]
        self._review(usage)
        if config.consolidation:
            self._consolidate(usage, indices[:PROBE_IMAGES])
        return torch.stack(self.exposures).mean(dim=0)

    def _review(self, usage: list[Tensor]) -> None:
        """Hindsight, while slots still have the numbers that the plan gave them."""
        config = self.adapter.config
        self.hindsight = torch.full_like(self.priors, -1.0)
        self.outcome = self.priors.new_zeros(len(self.growths), 2)
        for row, outcome, growth, used in zip(self.hindsight, self.outcome, self.growths, usage, strict=True):
            slot = growth.decision.slot
            row[SIGNALS.index("consolidation")] = sharing(growth.block, self.known)
            if growth.learnt_rank is not None:
                row[SIGNALS.index("rank")] = rank_share(growth.learnt_rank, config)
            if growth.decision.action == OPEN and self.known.any():
                told_apart = used[slot] - growth.block.routing[self.known, slot].mean()
                row[SIGNALS.index("novelty")] = told_apart.clamp_min(0)
            outcome[0], outcome[1] = used.max(), sum(growth.bank.ranks) / (config.max_slots * config.r_max)

    def _consolidate(self, usage: list[Tensor], indices: Tensor) -> None:
        def tokens() -> Tensor:
            return encode_sample(self.adapter, self.feed, indices).features[:, : self.adapter.backbone.width]

        config, units = self.adapter.config, []
        for position, (growth, used) in enumerate(zip(self.growths, usage, strict=True)):
            flagged, slot = growth.decision.signals["consolidation"] >= 0.5, growth.decision.slot
            unit = Consolidation(
                config, growth.bank, growth.block, self.known, used.tolist(), growth.stability, flagged
            )
            if config.merge_same_domain and slot is not None and (event := unit.fold_back(slot)):
                self.events.append(event)
                self.exposures[position] = self.exposures[position].maximum(growth.block.routing[:, event["into"]])
            units.append(unit)
        if not self.routing_known:  # the other changes need its veto
            return
        reference = tokens()
        for unit in units:
            self.events += unit.run(lambda: float((tokens() - reference).square().sum(dim=1).mean()))

    def learn_from_hindsight(self, unexplained_drift: float | None) -> None:
        """`unexplained_drift` is in units of the within-class variance."""
        if unexplained_drift is not None:
            shared = [growth.decision.slot is not None and not growth.opened for growth in self.growths]
            self.hindsight[shared, SIGNALS.index("conflict")] = unexplained_drift / (unexplained_drift + HARMFUL_DRIFT)
        memory = self.memory
        memory.history = memory.history.extended(self.state, self.outcome.flatten(), self.priors, self.hindsight)
        memory.planner.learn_from(memory.history)

    def decisions(self) -> list[dict[str, Any]]:
        """For the log."""
        records = []
        for growth, evidence in zip(self.growths, self.evidence, strict=True):
            decision = growth.decision
            figures = decision.signals | {"distance": evidence.distance, "claimed": evidence.claimed}
            choice = {key: getattr(decision, key) for key in ("action", "slot", "new_ranks", "trains_core")}
            records.append({"block": growth.bank.index, **choice} | {k: round(v, 4) for k, v in figures.items()})
        return records
