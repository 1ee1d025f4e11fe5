"""The order of a combination: join the slots, follow the class means, pool the statistics, calibrate."""

import dataclasses
from typing import Any

import torch

from nhlora_hf.errors import require
from nhlora_hf.heads.anomaly import NormalStatistics
from nhlora_hf.heads.multi_label import LabelStatistics
from nhlora_hf.heads.queries import QuerySlot
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.combine.classes import Ledger
from nhlora_hf.learning.combine.corrections import combined_index
from nhlora_hf.learning.combine.lineage import Lineage
from nhlora_hf.learning.combine.pooling import Points, Pool, combine_queries, follow, is_moved
from nhlora_hf.learning.combine.slots import CombinedBlock, combine_blocks, same_tensors
from nhlora_hf.learning.combine.sources import Source, with_a_slot
from nhlora_hf.learning.editing import refit_head
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.interface import log_entry
from nhlora_hf.learning.removal import drop_empty_rows, make_positive
from nhlora_hf.learning.sensing import encode_sample
from nhlora_hf.learning.state import BlockState, LearningState, commit_state
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.state import SlotsRecord

COMBINED = "adapters combined"


def combined_labels(sources: list[Source], rows: int) -> LabelStatistics:
    """The sides' sums less their ancestors'. `rows` is the number of labels in the combination."""
    own = [(source, source.state.labels) for source in sources if source.state.labels]
    total = LabelStatistics.empty(rows, own[0][1].present.shape[1] - 1)
    for source, statistics in own:
        total.add(statistics, source.rows, source.count)
    return total


def require_counted_once(sources: list[Source]) -> None:
    """Refuse adapters whose sum would hold an image twice for one label, or both with the label and without it."""
    cells, shown, counts = [], [], []
    for source in sources:
        index = source.state.index[source.state.index.live]
        rows = source.rows.cpu()[index.rows.long()]
        cells.append((index.digests ^ rows)[rows >= 0])
        shown.append(index.slots[rows >= 0].long())
        counts.append(torch.full_like(shown[-1], source.count))
    distinct, places = torch.cat(cells).unique(return_inverse=True)
    annotated, present = (
        torch.zeros_like(distinct).index_add(0, places, own)
        for own in (torch.cat(counts), torch.cat(counts) * torch.cat(shown))
    )
    wrong = int(((annotated > 1) | (present < 0) | (present > annotated)).sum())
    require(
        not wrong,
        f"more than one of these adapters has learnt, corrected or forgotten the same {wrong} annotations, which would "
        "be miscounted. Learn the data of one with the other instead, which counts each annotation once",
    )


def combined_config(lead: NHLoraConfig, inputs: list[tuple[NHLoraConfig, Ledger]], joined: Ledger) -> NHLoraConfig:
    """The options are those of `lead`, with room for the slots of all."""
    configs, row_names = [config for config, _ in inputs], [row.name for row in joined.rows]
    classes, latest = list(dict.fromkeys(row_names)), max(configs, key=lambda own: (own.task_index, own.fingerprint))
    ids, next_id = _class_ids(inputs, joined, classes)
    config = dataclasses.replace(
        lead,
        classes=classes,
        class_ids=ids,
        next_class_id=next_id,
        row_classes=[],
        task_index=latest.task_index + 1,
        parent_fingerprint=latest.fingerprint,
        novelty_scores=None,
        query_slots=0,
        normal_class=inputs[0][0].normal_class,
        keeps_distances=all(own.keeps_distances for own in configs),
        r_max=max(own.r_max for own in configs),
        max_slots=max(own.max_slots for own in configs),
    )
    config.name_rows(row_names)
    return config


def _class_ids(inputs: list[tuple[NHLoraConfig, Ledger]], joined: Ledger, classes: list[str]) -> tuple[list[int], int]:
    """A class keeps an id that no input has ever given to another. The rest get ids that none has used."""
    name_of = {origin: row.name for row in joined.rows for origin in row.origins}
    meanings = []
    for config, ledger in inputs:
        now = {row.name: name_of.get(min(row.origins), row.name) for row in ledger.rows}
        meanings.append({number: now[name] for name, number in zip(config.classes, config.class_ids, strict=True)})
    kept: dict[str, int] = {}
    for number, name in sorted({pair for meaning in meanings for pair in meaning.items()}):
        issuers = (own for own, (config, _) in zip(meanings, inputs, strict=True) if number < config.next_class_id)
        if all(meaning.get(number) == name for meaning in issuers):
            kept.setdefault(name, number)
    first = max(config.next_class_id for config, _ in inputs)
    fresh = {name: number for number, name in enumerate((name for name in classes if name not in kept), first)}
    return [kept[name] if name in kept else fresh[name] for name in classes], first + len(fresh)


def become_combination(
    adapter: Adapter,
    config: NHLoraConfig,
    sources: list[Source],
    lineage: Lineage,
    images: FeatureCache | None,
    note: dict[str, Any],
) -> list[str]:
    """`note` joins the log entry. Returns the classes whose features moved with nothing to show where to."""
    blocks = combine_blocks(sources, lineage, config)
    moved = [source for source in sources if is_moved(source, blocks)]

    require(
        not (config.multi_label and _have_trained(sources)),
        "these multi-label adapters have trained apart, so their features differ; learn the data of one with the other",
    )
    points = _watch(adapter, config, blocks, moved, images) if images and moved else {}
    _take_weights(adapter, config, blocks)
    adapted = adapter.adapted_features

    pool, rows = Pool(sources, len(config.row_names)), len(config.row_names)
    movements = [follow(own, sources, blocks, points.get(own), adapted) for own in sources if not config.multi_label]
    labels, confidence = combined_labels(sources, rows) if config.multi_label else None, pool.confidence()
    if labels:
        statistics = ClassStatistics.empty(rows, 0, adapter.device)
        statistics.counts = labels.counts[:, 1].to(adapter.device)
    else:
        statistics = pool.statistics(movements, adapter.head.settings, _have_trained(sources))
    normal = None if config.normal_class is None else NormalStatistics.empty(adapter.backbone.width)
    for source in sources:
        if normal and source.state.normal:
            normal.add(source.state.normal, source.count)
    if not config.keeps_distances:
        confidence.distances = torch.zeros_like(confidence.quantiles)
    queries = combine_queries(sources, moved, len(config.row_names), config.max_query_slots)
    for query in queries.queries:
        adapter.head.queries.append(QuerySlot(adapter.backbone.width, len(config.row_names)).to(adapter.device))
        adapter.head.query_slots[-1].query = query
    index = combined_index(sources, lineage, config.row_names, None if labels else queries.places)

    states, slots = [], []
    for position, (bank, block) in enumerate(zip(adapter.banks, blocks, strict=True)):
        own_routing = [source.state.blocks[position].routing @ block.places[source] for source in sources]
        routing = pool.mean(own_routing, pool.images.clamp_min(0))
        states.append(BlockState(block.inputs, routing, block.core_images))
        usage = [round(share, 4) for share in (statistics.counts @ routing / statistics.counts.sum()).tolist()]
        slots.append(SlotsRecord(block=bank.index, ranks=list(bank.ranks), usage=usage, dead=[]))
    entry = log_entry(config.task_index, COMBINED) | {"slots": slots, "unlabeled": False, "replace": False} | note
    entry["images"] = len(images) if images and points else 0
    log, planner = list(lineage.entries.values()), sources[0].state.planner
    state = LearningState(statistics, confidence, states, planner, log, queries.statistics, index, labels, normal)
    require(statistics.counts.any(), "between them, these adapters have forgotten every image")
    entry |= drop_empty_rows(adapter, state)
    for own in state.queries:
        make_positive(own, adapter.backbone.width)
    refit_head(adapter, state)
    state.log.append(entry)
    commit_state(adapter, state)

    blind = [source.rows[own.blind] for source, own in zip(sources, movements, strict=False) if source.is_side]
    names = config.row_names
    return list(dict.fromkeys(names[row] for row in sorted(row for own in blind for row in own.tolist()) if row >= 0))


def _watch(
    adapter: Adapter, config: NHLoraConfig, blocks: list[CombinedBlock], moved: list[Source], images: FeatureCache
) -> dict[Source, Points]:
    """How the images' features change from each source's weights to the combination's."""
    _take_weights(adapter, config, blocks)
    indices, adapted, points = torch.arange(len(images)), adapter.adapted_features, {}
    after = encode_sample(adapter, images, indices).features
    for source in moved:
        adapter.restore_snapshot(source.snapshot)
        own = encode_sample(adapter, images, indices)
        routing = [
            bank.routes.weights(pooled) for bank, pooled in zip(adapter.banks, own.pooled.unbind(1), strict=True)
        ]
        points[source] = Points(own.features, (after - own.features)[:, :adapted], list(map(with_a_slot, routing)))
    return points


def _have_trained(sources: list[Source]) -> bool:
    """Whether any has weights that another lacks."""
    first, *others = (
        [b for bank in source.banks for update in (bank.core, *bank.slots) for _, b in update if b.any()]
        for source in sources
    )
    return not all(same_tensors(first, other) for other in others)


def _take_weights(adapter: Adapter, config: NHLoraConfig, blocks: list[CombinedBlock]) -> None:
    adapter.rebuild(config)
    for bank, block in zip(adapter.banks, blocks, strict=True):
        bank.write(block.values)
        bank.routes.variance = block.variance.clone()
        bank.set_trainable(core=False)
    adapter.sync()
    # `rebuild` leaves NaN for a loader to fill, and calibration need not write every tensor of a head.
    head = adapter.head
    head.load_state_dict(type(head)(head.settings, len(config.row_names)).state_dict(), strict=False)
    adapter.model.forward.unverified.discard(adapter.name)
