"""Renaming, merging and retiring classes, from the stored statistics alone.

A merged class keeps a row of the head for each of its parts. One mean would lie near the larger part, or near neither.
"""

import torch
from torch import Tensor

from nhlora_hf.data.examples import class_name
from nhlora_hf.data.feed import Feed
from nhlora_hf.errors import require, require_known
from nhlora_hf.plasticity.calibration import calibrate
from nhlora_hf.plasticity.memory import Memory
from nhlora_hf.plasticity.sensing import encode_sample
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

    memory, ids = Memory.load(adapter), dict(zip(config.classes, config.class_ids, strict=True))
    owners = {row: merge.get(name, name) for row, name in enumerate(config.row_names) if name not in retire}
    config.classes, config.class_ids = names, [ids[name] for name in kept]
    _keep_rows(adapter, memory, {row: rename.get(name, name) for row, name in owners.items()})
    if retire:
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


def drop_parts(adapter: Adapter, memory: Memory, classes: list[str]) -> None:
    """Leave one row to each of `classes`."""
    names, chosen = adapter.config.row_names, set(classes)
    last = {name: row for row, name in enumerate(names)}
    _keep_rows(adapter, memory, {row: n for row, n in enumerate(names) if n not in chosen or last[n] == row})


def assign_rows(adapter: Adapter, feed: Feed) -> Tensor:
    """The head's row for each of the feed's labels. A merged class's images are relabelled by their nearest part."""
    parts: dict[str, list[int]] = {name: [] for name in feed.classes}
    for row, name in enumerate(adapter.config.row_names):
        parts.get(name, []).append(row)
    places = torch.zeros_like(feed.labels)
    for label, rows in enumerate(parts.values()):
        if len(rows) > 1:
            own = (feed.labels == label).nonzero().flatten()
            places[own] = adapter.head.cosines(encode_sample(adapter, feed, own).features)[:, rows].argmax(dim=1).cpu()
    most = max(map(len, parts.values()))
    used, feed.labels = (feed.labels * most + places).unique(return_inverse=True)
    pairs = [(feed.classes[code // most], code % most) for code in used.tolist()]
    feed.classes = [name for name, _ in pairs]
    return torch.tensor([parts[name][place] for name, place in pairs], device=adapter.device)


def _keep_rows(adapter: Adapter, memory: Memory, owners: dict[int, str]) -> None:
    """`owners` maps each row that stays to its class."""
    rows, head = torch.tensor(list(owners), dtype=torch.long, device=adapter.device), adapter.head
    memory.keep_classes(rows)
    head.weight, head.thresholds = head.weight[rows], head.thresholds[rows]
    adapter.config.name_rows(list(owners.values()))
    adapter.sync()
