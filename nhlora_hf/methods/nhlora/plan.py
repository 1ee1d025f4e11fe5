"""The plan for a task: what was sensed, and one decision for each block."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nhlora_hf.distributed import on_main_process
from nhlora_hf.methods.nhlora.decisions import Decision, Evidence, decide, gather_evidence
from nhlora_hf.methods.nhlora.growth import Growth
from nhlora_hf.methods.nhlora.input_statistics import InputStatistics
from nhlora_hf.methods.nhlora.recording import TaskSummary
from nhlora_hf.methods.nhlora.sensing import Sample, WarmUp, claimed_share
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.tuner.adapter import Adapter


@dataclass
class Plan:
    known: Tensor  # [classes]: which had statistics before the task
    warm_up: WarmUp
    inputs: list[InputStatistics]  # of the whole task, for each block
    evidence: list[Evidence]
    description: Tensor  # the task state of equation 6
    priors: Tensor  # [blocks, signals], in logits
    decisions: list[Decision] = field(default_factory=list)

    def signals(self, state: LearningState) -> Tensor:
        """[blocks, signals], with a gradient to the planner."""
        return state.planner.signals(self.description, self.priors, state.history)

    def record_inputs(self, growths: list[Growth], sample: Sample) -> list[Tensor]:
        """Add the task to its slots' input statistics, moved as `sample` moved in training. Returns their usage."""
        blocks = zip(self.inputs, self.warm_up.sample.input_statistics(), sample.input_statistics(), strict=True)
        usage = []
        for growth, (inputs, before, after), pooled in zip(growths, blocks, sample.pooled.unbind(1), strict=True):
            growth.add_inputs(inputs.moved(before, after))
            usage.append(growth.bank.routes.weights(pooled).mean(dim=0))
            growth.note_strays(usage[-1])
        return usage

    def records(self, growths: list[Growth]) -> list[dict[str, Any]]:
        return [
            growth.decision.record(growth.bank.index, item) for growth, item in zip(growths, self.evidence, strict=True)
        ]


def make_plan(
    adapter: Adapter, state: LearningState, summary: TaskSummary, warm: WarmUp, rows: Tensor, unlabeled: bool
) -> Plan:
    config, known = adapter.config, state.statistics.counts > 0
    claimed = 0.0 if unlabeled else claimed_share(adapter, state, warm.sample, rows)
    evidence = [
        gather_evidence(block, inputs, known, claimed, rank)
        for block, inputs, rank in zip(state.blocks, summary.inputs, warm.gradient_ranks, strict=True)
    ]
    tokens = warm.sample.features[:, : adapter.backbone.width]
    mean, variance = tokens.mean(dim=0), tokens.var(dim=0, correction=0)
    description = state.history.task_state(mean, variance, warm.gradient_norms, warm.entropy)
    priors = torch.stack([item.priors(config) for item in evidence]).to(adapter.device)
    plan = Plan(known, warm, summary.inputs, evidence, description, priors)

    guessed = unlabeled and bool(config.classes)

    def decide_all() -> list[Decision]:
        blocks = zip(plan.signals(state).tolist(), evidence, adapter.banks, state.blocks, summary.inputs, strict=True)
        return [
            decide(config, signals, item.nearest, bank.ranks, inputs.images > 2 * block.core_images, guessed)
            for signals, item, bank, block, inputs in blocks
        ]

    plan.decisions = on_main_process(decide_all)  # so that rounding cannot make processes grow apart
    return plan
