"""Sorting the data of a round by what the adapter already knows of it, so that every image counts once."""

import logging
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nhlora_hf.classifier.label_checks import MAX_PAIRS_SHOWN, without_conflicts
from nhlora_hf.classifier.predicting import Prediction, predictions
from nhlora_hf.data.annotations import UNKNOWN, Annotations
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.streams import Task
from nhlora_hf.errors import require, shortlist
from nhlora_hf.learning.index import ImageIndex, image_keys, label_keys
from nhlora_hf.learning.multi_label import held_annotations
from nhlora_hf.serving.runtimes import RoutedModel

MIN_CHECKED = 5  # new images of a known class; fewer say nothing about a batch
FIRST_CHECKED, MOST_CHECKED = 6, 24
CONTRADICTED = 1 / 3  # an image's label is contradicted if it gets less than this share of the best class's score
UNLIKE = 0.99  # the novelty above which an image is like no class, and so contradicts no label
logger = logging.getLogger(__name__)


@dataclass
class Delivery:
    """A round's data, sorted.

    Attributes:
        examples: All images but those that a correction or a conflict leaves out.
        task: The new and the relabelled images, with the known ones to rehearse. None if there are none to learn.
        relabelled: The digests of the images that move to another class.
        counts: How many images are `new`, `known`, `relabelled`, `repeated` in the data, or `removed` earlier.
    """

    examples: Examples
    task: Task | None
    relabelled: set[bytes] = field(default_factory=set)
    counts: dict[str, int] = field(default_factory=dict)

    @classmethod
    def unsorted(cls, task: Task) -> "Delivery":
        return cls(task.train, task)


def sort_delivery(task: Task, index: ImageIndex, force: bool) -> Delivery:
    """Sort a round by the index of learnt images. With `force`, images that were taken out of a class return to it."""
    parts = [task.train, *([task.rehearse] if task.rehearse else [])]
    if not force:
        parts = [_select(part, ~_undoes_a_correction(part, index)) for part in parts]
    removed = len(task.train) - len(parts[0])
    if task.rehearse:  # a rehearsed copy that still has its old label must not cancel a correction
        digests = image_keys(parts[1])
        parts[1] = _select(parts[1], ~(torch.isin(digests, image_keys(parts[0])) & _is_current(parts[1], index)))
    examples, *rehearsed = without_conflicts(parts)
    distinct = _distinct(examples)

    is_learnt = index.find(image_keys(distinct)) >= 0
    is_known = _is_current(distinct, index)
    relabelled = _select(distinct, is_learnt & ~is_known)
    if task.replace:  # the classes forget, so they learn their known images again
        is_known.fill_(False)
    known, fresh = _select(distinct, is_known), _select(distinct, ~is_known)
    counts = {"new": len(fresh) - len(relabelled), "known": len(known), "relabelled": len(relabelled)}
    counts |= {"repeated": len(examples) - len(distinct), "removed": removed}

    old = [part for part in (*rehearsed, known) if part]
    rehearse = _distinct(Examples.joined(old)) if len(old) > 1 else next(iter(old), None)
    sorted_task = Task(fresh, replace=task.replace, rehearse=rehearse) if fresh else None
    return Delivery(examples, sorted_task, set(relabelled.digests()), counts)


def sort_annotations(examples: Examples, index: ImageIndex, known: list[str], force: bool) -> Delivery:
    """`sort_delivery` for several labels. An image counts once for each label, and its latest annotation holds."""
    given, (keys, copy_of) = examples.annotated(), image_keys(examples).unique(return_inverse=True)
    values = torch.full((len(keys), len(given.names)), UNKNOWN, dtype=torch.int8)
    values.scatter_reduce_(0, copy_of[:, None].expand(given.values.shape), torch.from_numpy(given.values), "amax")
    firsts = torch.full_like(keys, len(examples)).scatter_reduce(0, copy_of, torch.arange(len(examples)), "amin")
    distinct = examples.select(firsts.tolist())

    held, was_removed = held_annotations(index, keys, given.names)
    # A file that still says what was since corrected or forgotten must not undo that.
    is_outdated = (values >= 0) & (values != held) & was_removed & (not force)
    is_unseen = torch.tensor([name not in known for name in given.names]) & ~((values > 0) & ~is_outdated).any(dim=0)
    if unseen := [
        name for name, own, old in zip(given.names, is_unseen, is_outdated.T, strict=True) if own and not old.any()
    ]:
        logger.warning("no image shows %s, so that is not learnt", shortlist(unseen))
    values = values.masked_fill(is_outdated | is_unseen, UNKNOWN)
    is_fresh = (values >= 0) & (values != held)
    is_changed = (is_fresh & (held >= 0)).any(dim=1)
    counts = {"new": is_fresh.any(dim=1) & ~is_changed, "known": ~is_fresh.any(dim=1) & (values >= 0).any(dim=1)}
    counts |= {"relabelled": is_changed, "removed": is_outdated.any(dim=1)}
    totals = {kind: int(images.sum()) for kind, images in counts.items()} | {"repeated": len(examples) - len(distinct)}
    fresh = distinct.with_annotations(Annotations(given.names, values.masked_fill(~is_fresh, UNKNOWN).numpy()))
    whole = distinct.with_annotations(Annotations(given.names, values.numpy()))
    return Delivery(whole, Task(fresh) if fresh else None, set(), totals)


def _undoes_a_correction(examples: Examples, index: ImageIndex) -> Tensor:
    return index.was_removed(image_keys(examples), label_keys(examples.labels)) & ~_is_current(examples, index)


def _is_current(examples: Examples, index: ImageIndex) -> Tensor:
    """[images]: whether the adapter holds each under the label that it has here."""
    return torch.isin(image_keys(examples) ^ label_keys(examples.labels).long(), index.pairs()[index.live])


def _select(examples: Examples, mask: Tensor) -> Examples:
    return examples if mask.all() else examples.select(mask.nonzero().flatten().tolist())


def _distinct(examples: Examples) -> Examples:
    firsts: dict[bytes, int] = {}
    for index, digest in enumerate(examples.digests()):
        firsts.setdefault(digest, index)
    return examples if len(firsts) == len(examples) else examples.select(firsts.values())


def require_plausible_labels(model: RoutedModel, delivery: Delivery) -> None:
    """Refuse a round in which most new images of a known class are recognised as another known class."""
    classes = model.classes
    if delivery.task is None or len(classes) < 2:
        return
    examples, known, doubts = delivery.task.train, set(classes), []
    digests = examples.digests()

    def rivals(indices: list[int], label: str) -> list[str]:
        images = ((examples.name(index), examples.source(index)) for index in indices)
        answers = predictions(model, images, top_k=len(classes))
        return [answer.top[0][0] for answer in answers if contradicts(answer, label)]

    for name in filter(known.__contains__, examples.classes):
        # A relabelled image was learnt under its old label, so the model is bound to contradict the new one.
        members = [index for index in examples.by_class[name] if digests[index] not in delivery.relabelled]
        members = members[:MOST_CHECKED]  # they are in the order of their digests, which is a random one
        if len(members) < MIN_CHECKED or not (found := rivals(members[:FIRST_CHECKED], name)):
            continue
        found += rivals(members[FIRST_CHECKED:], name)
        if len(found) > len(members) / 2:
            rival, count = Counter(found).most_common(1)[0]
            others = "" if count == len(found) else " or another class"
            doubts.append(f"{len(found)} of {len(members)} new images checked in {name!r} look like {rival!r}{others}")
    require(
        not doubts,
        f"{shortlist(doubts, MAX_PAIRS_SHOWN)}, so the batch may be mislabelled. Nothing was learnt. If the labels are "
        "right, as when you feed back the model's own mistakes, add --trust_labels",
    )


def contradicts(answer: Prediction, label: str) -> bool:
    """Whether a prediction over all classes recognises the image as another class than `label`."""
    is_unlike = answer.novelty is not None and answer.novelty > UNLIKE
    return not is_unlike and dict(answer.top)[label] < CONTRADICTED * answer.score
