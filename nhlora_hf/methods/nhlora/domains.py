"""Growth by need: a slot for each domain of images, in every block. One that never trained has no ranks."""

from typing import Any

import torch
import torch.nn.functional as F

from nhlora_hf.methods.nhlora.decisions import BOOTSTRAP, EXPAND, OPEN, REUSE, Decision
from nhlora_hf.methods.nhlora.growth import Growth, grow
from nhlora_hf.methods.nhlora.history import SIGNALS
from nhlora_hf.methods.nhlora.need import Need
from nhlora_hf.methods.nhlora.recording import TaskSummary, summarise_task
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.methods.nhlora.task_state import NHLoraTask
from nhlora_hf.tuner.adapter import Adapter


def grow_by_need(
    adapter: Adapter, state: LearningState, summary: TaskSummary, need: Need, may_open: bool
) -> list[Growth]:
    """Nothing grows, and no key moves, where a task that does not train joins a slot that exists."""
    config, banks = adapter.config, adapter.banks
    opens = need.is_new_domain and (may_open or not _has_ranks(adapter))
    if not (need.trains or opens) and all(block.slots for block in state.blocks):
        for block, inputs, item in zip(state.blocks, summary.inputs, need.evidence, strict=True):
            if item.nearest is not None and not need.is_new_domain:
                block.slots[item.nearest] = block.slots[item.nearest].merged(inputs)
        return []

    growths, first = [], len(banks) - need.blocks(len(banks))
    for position, (bank, item) in enumerate(zip(banks, need.evidence, strict=True)):
        signals = dict(zip(SIGNALS, item.priors(config).sigmoid().tolist(), strict=True))
        signals |= {"rank_budget": config.r, "gate": float(bank.routes.gate)}
        trains, slot, source = position >= first, item.nearest, None
        if slot is None or opens:
            action, held = BOOTSTRAP if slot is None else OPEN, 0
            # Without training, only a copy leaves the features as they were.
            if slot is not None and (config.copy_nearest_slot or not trains):
                source, held = slot, bank.ranks[slot]
            slot = len(bank.ranks)
        else:
            held = bank.ranks[slot]
            action = EXPAND if trains and held < config.r else REUSE
        decision = Decision(action, slot, source, max(config.r - held, 0) * trains, False, signals)
        growths.append(grow(bank, state.blocks[position], decision, summary.inputs[position]))
        if not trains:
            bank.let_learn(core=False)
    adapter.sync()
    return growths


def settle_by_need(adapter: Adapter, current: NHLoraTask, need: Need) -> TaskSummary:
    """Damp and freeze what trained, and place the keys. Returns the task as the adapter now sees it."""
    cache, growths, before, rows = current.cache, current.growths, current.summary, current.rows
    is_routed = _has_ranks(adapter) and any(len(growth.bank.ranks) > 1 for growth in growths)
    images = len(cache) + len(current.task.rehearse or ())
    for growth in _trained(growths, need):
        gate, rank = growth.bank.routes.gate, growth.old_ranks + growth.decision.new_ranks
        growth.settle(gate, gate.new_ones(rank), images, adapter.config, trusted=1.0)
        growth.bank.let_learn(core=False)
    summary = summarise_task(adapter, cache, rows) if need.trains else before
    for growth, inputs in zip(growths, summary.inputs, strict=False):
        growth.add_inputs(inputs)
    if is_routed:  # the keys have moved, and with them the features
        summary = summarise_task(adapter, cache, rows)
    counts = summary.classes.statistics.counts
    for position, growth in enumerate(growths):
        if not is_routed:
            own = torch.full_like(rows, growth.decision.slot or 0)
            summary.routing[position] = F.one_hot(own, len(growth.bank.ranks)).float()
        growth.note_strays(counts @ summary.routing[position] / counts.sum())
    return summary


def decision_records(growths: list[Growth], need: Need) -> list[dict[str, Any]]:
    """For the log: the blocks that trained."""
    trained = _trained(growths, need)
    evidence = need.evidence[len(need.evidence) - len(trained) :]
    return [growth.decision.record(growth.bank.index, item) for growth, item in zip(trained, evidence, strict=True)]


def _trained(growths: list[Growth], need: Need) -> list[Growth]:
    return growths[len(growths) - need.blocks(len(growths)) :]


def _has_ranks(adapter: Adapter) -> bool:
    """Without any, the routing changes no feature."""
    return any(any(bank.ranks) for bank in adapter.banks)
