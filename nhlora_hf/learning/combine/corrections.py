"""The combination's index of images, and the images that its sum would hold twice or less than not at all.

The combination is the sides less their ancestors. That is right for an image that one side added or took out. If two
sides did the same, the image is taken out of the sources again, until the sum holds it once or not at all.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nhlora_hf.data.examples import Examples
from nhlora_hf.errors import require
from nhlora_hf.learning.combine.lineage import Lineage
from nhlora_hf.learning.combine.sources import Source
from nhlora_hf.learning.feature_cache import FeatureCache
from nhlora_hf.learning.index import ImageIndex, image_keys, images_with_keys, label_keys
from nhlora_hf.learning.removal import CHUNK, encode_learnt, subtract_patches
from nhlora_hf.tuner.adapter import Adapter


def count_once(
    adapter: Adapter, sources: list[Source], examples: Examples | None, read: Callable[[Examples], FeatureCache]
) -> None:
    """Take the images that would be miscounted out of the sources. `examples` must hold those, and may hold others."""
    surplus = _surplus(sources)
    wanted = torch.cat([source.state.index.digests[own] for source, own in zip(sources, surplus, strict=True)]).unique()
    if not len(wanted):
        return
    keys = image_keys(examples) if examples else wanted[:0]
    missing = int((~torch.isin(wanted, keys)).sum())
    require(
        not missing,
        f"more than one of these adapters has learnt, relabelled or forgotten the same {len(wanted)} images, which "
        f"would be miscounted. Give those images with --images{f'; it lacks {missing} of them' if examples else ''}",
    )
    assert examples is not None
    for source, entries in zip(sources, surplus, strict=True):
        if len(entries):
            adapter.restore_snapshot(source.snapshot)
            cache = read(images_with_keys(examples, source.state.index.digests[entries]))
            subtract_patches(adapter, source.state, entries, cache)
            views, parts = source.state.index.views[entries], torch.arange(len(cache)).split(CHUNK)
            encoded = ((entries[part], encode_learnt(adapter, cache, part, views[part])) for part in parts)
            source.take_out(encoded, adapter.backbone.width)


def _surplus(sources: list[Source]) -> list[Tensor]:
    """For each source, the entries of its index to take out."""
    entries = [_counted(source) for source in sources]
    digests = torch.cat([source.state.index.digests[own] for source, own in zip(sources, entries, strict=True)])
    rows = torch.cat([_rows(source)[own] for source, own in zip(sources, entries, strict=True)])
    counts = torch.cat([torch.full_like(own, source.count) for source, own in zip(sources, entries, strict=True)])
    pairs, pair_of = (digests ^ rows).unique(return_inverse=True)
    totals = torch.zeros_like(pairs).index_add(0, pair_of, counts)[pair_of]

    held = (totals > 0).nonzero().flatten()
    images, image_of = digests[held].unique(return_inverse=True)
    # An image that is held in two rows, or twice in one, stays where a side has it first.
    candidates = torch.where(counts[held] == 1, held, len(digests))
    keeper = torch.full_like(images, len(digests)).scatter_reduce(0, image_of, candidates, "amin")[image_of]
    is_wrong = totals < 0
    is_shared = torch.zeros_like(images).index_add(0, image_of, counts[held])[image_of] > 1
    is_wrong[held] = is_shared & (held != keeper)
    found = [own[wrong] for own, wrong in zip(entries, is_wrong.split(list(map(len, entries))), strict=True)]
    return [torch.cat([own, _emptied_twice(source, sources)]) for own, source in zip(found, sources, strict=True)]


def _emptied_twice(source: Source, sources: list[Source]) -> Tensor:
    """The entries of an ancestor whose rows the combination lacks, because several sides have taken them all out."""
    index = source.state.index
    entries = (index.live & (_rows(source) < 0)).nonzero().flatten()
    if source.is_side:
        return entries[:0]
    sides = torch.zeros_like(entries)
    for side in filter(lambda own: own.is_side, sources):
        removals = torch.tensor([position for position, entry in enumerate(side.state.log) if "removed" in entry])
        sides += torch.isin(
            index.digests[entries], side.state.index.digests[torch.isin(side.state.index.gone, removals)]
        )
    return entries[sides > 1]


def require_agreed_labels(sources: list[Source], row_names: list[str]) -> None:
    """Refuse images that the sides hold under different classes, unless one side has corrected the other."""
    labels = label_keys(row_names).long()
    digests = torch.cat([source.state.index.digests[_counted(source)] for source in sources])
    own = torch.cat([labels[_rows(source)[_counted(source)]] for source in sources])
    counts = torch.cat([torch.full_like(_counted(source), source.count) for source in sources])
    pairs, pair_of = (digests ^ own).unique(return_inverse=True)
    images = torch.zeros_like(pairs).index_copy(0, pair_of, digests)
    held = images[torch.zeros_like(pairs).index_add(0, pair_of, counts) > 0]
    conflicts = len(held) - len(held.unique())
    require(
        not conflicts,
        f"conflict: these adapters have learnt {conflicts} images under different classes. Learn those images with the "
        "right labels, or forget them, on one side, and combine again",
    )


def combined_index(
    sources: list[Source], lineage: Lineage, row_names: list[str], slots: list[list[int | None]] | None
) -> ImageIndex:
    """After `count_once`. `slots` gives each source's query slots their numbers in the combination.

    It is None for multi-label adapters, whose entries say in that column whether the image shows the label.
    """
    positions = {fingerprint: position for position, fingerprint in enumerate(lineage.entries)}
    labels, parts = label_keys(row_names), []
    for number, source in enumerate(sources):
        index = source.state.index[torch.arange(len(source.state.index))]
        # The last place is for images that are live, and the one before it for those that this combination takes out.
        moved = torch.tensor([*(positions[entry["fingerprint"]] for entry in source.state.log), len(positions), -1])
        index.tasks, index.gone = moved[index.tasks.long()].int(), moved[index.gone.long()].int()
        index.rename(
            {name: row_names[row] for name, row in zip(source.row_names, source.rows.tolist(), strict=True) if row >= 0}
        )
        index.rows = _rows(source).int()
        index.mark_gone(index.live & (index.rows < 0), len(positions))  # of a class that another side retired
        index.labels = torch.where(index.live, labels[index.rows.long()], index.labels)
        if slots is not None:
            index.move_slots(slots[number])
        parts.append(index)
    counts = torch.cat([torch.full((len(part),), source.count) for part, source in zip(parts, sources, strict=True)])
    whole = ImageIndex.joined(parts)

    # Keep one entry for each image that the sum holds, and one for each removal.
    keys = whole.digests ^ whole.rows.long() ^ (whole.slots.long() << 32 if slots is None else 0)
    pairs, pair_of = keys.unique(return_inverse=True)
    is_held = whole.live & (torch.zeros_like(pairs).index_add(0, pair_of, counts * whole.live)[pair_of] > 0)
    held = _firsts(keys, is_held & (counts > 0))
    # A slot holds an image if any side that still has the image has put it there.
    for slot in range(max((place + 1 for own in slots or () for place in own if place is not None), default=0)):
        in_slot = torch.isin(keys[held], keys[is_held & whole.in_slot(slot)])
        whole.slots[held[in_slot]] |= 1 << slot
    gone = _firsts(whole.pairs() ^ (whole.gone.long() << 32), ~whole.live)
    return whole[torch.cat([held, gone])]


def _firsts(keys: Tensor, among: Tensor) -> Tensor:
    """The first place of each key, among the places that the mask allows."""
    places = among.nonzero().flatten()
    distinct, key_of = keys[places].unique(return_inverse=True)
    return torch.full_like(distinct, len(keys)).scatter_reduce(0, key_of, places, "amin")


def _rows(source: Source) -> Tensor:
    """[entries]: each image's row in the combination, or -1."""
    return torch.cat([source.rows.cpu(), torch.tensor([-1])])[source.state.index.rows.long()]


def _counted(source: Source) -> Tensor:
    """The entries of a source's index whose images go into the combination."""
    return (_rows(source) >= 0).nonzero().flatten()
