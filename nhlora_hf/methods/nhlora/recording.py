"""What a task leaves behind: its classes' statistics, and how their images route."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.data.feature_cache import Batch, FeatureCache
from nhlora_hf.distributed import sum_over_processes
from nhlora_hf.heads.calibration import teach_head
from nhlora_hf.heads.collection import NewClasses, collect_classes
from nhlora_hf.heads.drift import Drift
from nhlora_hf.methods.nhlora.growth import Growth
from nhlora_hf.methods.nhlora.plan import Plan
from nhlora_hf.methods.nhlora.sensing import Sample
from nhlora_hf.methods.nhlora.state import LearningState
from nhlora_hf.methods.nhlora.task_state import Teacher
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.log import SlotsRecord

HEAD_EFFORT = "effort is head"


def record_task(
    adapter: Adapter, cache: FeatureCache, rows: Tensor, teacher: Teacher | None = None, drift: Drift | None = None
) -> tuple[NewClasses, list[Tensor]]:
    """The classes, and each block's mean routing [classes, slots]. The same pass shows `drift` how features moved."""
    banks = adapter.banks
    routing = [torch.zeros(len(rows), len(bank.ranks), device=adapter.device) for bank in banks]

    def features_of(batch: Batch) -> Tensor:
        encoding = adapter.encode(batch.hidden)
        for sums, bank, pooled in zip(routing, banks, encoding.pooled.unbind(dim=1), strict=True):
            sums.index_add_(0, batch.labels, bank.routes.weights(pooled))
        if teacher is not None and drift is not None:
            drift.add(batch.features(teacher(batch.positions, batch.hidden)[0]), encoding.token)
        return batch.features(encoding.token)

    new = collect_classes(cache, rows, adapter.head.settings.features, features_of)
    sum_over_processes(*(sums for sums in routing if sums.numel()))
    return new, [sums / new.statistics.counts[:, None] for sums in routing]


def record_inputs(growths: list[Growth], plan: Plan, sample: Sample) -> list[Tensor]:
    """Add the task to its slots' input statistics, moved as `sample` moved in training. Returns each slot's usage."""
    blocks = zip(plan.inputs, plan.warm_up.sample.input_statistics(), sample.input_statistics(), strict=True)
    return [
        growth.record(inputs.moved(before, after), pooled)
        for growth, (inputs, before, after), pooled in zip(growths, blocks, sample.pooled.unbind(1), strict=True)
    ]


def store_classes(
    adapter: Adapter,
    state: LearningState,
    new: NewClasses,
    routing: list[Tensor],
    head_only: str | None,
    trained_rows: Tensor | None = None,
) -> None:
    head, rows, counts = adapter.head, new.rows, new.statistics.counts
    if head.trains_rows:
        untaught = state.statistics.counts[rows] == 0
        head.weight[rows[untaught]] = F.normalize(new.statistics.means[untaught], dim=1)
        if trained_rows is not None:
            head.weight[rows] = F.normalize(trained_rows, dim=1)
    share = (counts / (counts + state.statistics.counts[rows]))[:, None]
    for block, own in zip(state.blocks, routing, strict=True):
        block.routing[rows] = block.routing[rows].lerp(own, share)
    teach_head(head, state.statistics, state.confidence, new, weighs=head_only != HEAD_EFFORT)


def slot_records(adapter: Adapter, state: LearningState, new: NewClasses, routing: list[Tensor]) -> list[SlotsRecord]:
    """For the log: each slot's usage by the task (equation 40), and those that no class uses."""
    records, counts = [], new.statistics.counts
    for bank, block, own in zip(adapter.banks, state.blocks, routing, strict=True):
        unused = (block.routing <= adapter.config.prune_usage).all(dim=0)
        dead = [] if state.served_unlabeled else unused.nonzero().flatten().tolist()
        usage = [round(share, 4) for share in (counts @ own / counts.sum()).tolist()]
        records.append(SlotsRecord(block=bank.index, ranks=list(bank.ranks), usage=usage, dead=dead))
    return records
