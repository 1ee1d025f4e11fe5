"""Renaming, merging and retiring classes, from the stored statistics alone."""

import torch
import torch.nn.functional as F

from nhlora_hf.data.examples import class_name
from nhlora_hf.errors import require, require_known
from nhlora_hf.plasticity.calibration import add_scores, calibrate
from nhlora_hf.plasticity.memory import Memory
from nhlora_hf.tuner.adapter import Adapter


def edit_classes(adapter: Adapter, rename: dict[str, str], merge: dict[str, str], retire: list[str]) -> None:
    """`merge` maps a class to the one that takes it in. All names but `rename`'s new ones are the present ones."""
    rename, merge = ({class_name(old): class_name(new) for old, new in pairs.items()} for pairs in (rename, merge))
    retire, config = [class_name(name) for name in retire], adapter.config
    gone = {*merge, *retire}
    require(rename or gone, "nothing to edit; give a class to rename, merge or retire")
    require_known([*rename, *gone, *merge.values()], config.classes, "class")
    for name in [*rename, *merge.values()]:
        require(name not in gone, f"class {name!r} is merged away or retired, so it cannot also stay")
    require(not set(merge) & set(retire), "a class cannot be both merged and retired")
    kept = [name for name in config.classes if name not in gone]
    names = [rename.get(name, name) for name in kept]
    require(kept, "at least one class must remain")
    require(
        all(names) and len(set(names)) == len(names), "a new name is empty or taken; to join two classes, merge them"
    )

    memory = Memory.load(adapter)
    for source, target in merge.items():
        _merge(adapter, memory, *adapter.rows([source, target]).split(1))
    rows = adapter.rows(kept)
    memory.keep_classes(rows)
    adapter.head.weight, adapter.head.thresholds = adapter.head.weight[rows], adapter.head.thresholds[rows]
    config.classes, config.class_ids = names, [config.class_ids[row] for row in rows.tolist()]
    if gone:
        calibrate(adapter, memory)
    adapter.advance()
    memory.log.append(
        memory.log[-1]
        | {"task": config.task_index, "name": None, "classes": [], "new_classes": 0, "images": 0}
        | {"data_fingerprint": None, "head_only": "classes edited", "decisions": [], "consolidation": []}
        | {"replace": False}
        | {"unlabeled": False, "held_back": None, "edit": {"rename": rename, "merge": merge, "retire": retire}}
    )
    memory.commit(adapter)


def _merge(adapter: Adapter, memory: Memory, source: torch.Tensor, target: torch.Tensor) -> None:
    moments, confidence, weight = memory.moments, memory.confidence, adapter.head.weight
    both = torch.cat([source, target])
    weight[target] = F.normalize(moments.counts[both][None] @ weight[both], dim=1)  # a learnt head has no other source
    memory.add_routing(target, moments.counts[source], [block.routing[source] for block in memory.blocks])
    moments.join(target, moments.counts[source], moments.means[source])
    confidence.gain_losses[target] += confidence.gain_losses[source]
    row = int(source)
    add_scores(
        confidence, int(target), float(confidence.images[row]), confidence.quantiles[row], confidence.log_scale[row]
    )
