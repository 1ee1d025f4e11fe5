"""Augmented views of a task's images, which show the head what to ignore.

A few dozen images per class cannot determine a covariance of thousands of features. But an image and a cropped or
turned view of it are two samples of one class, whatever that class is. So each such pair joins the within-class
scatter, and moves no mean:

    scatter += d d',    d = (features(view) - features(image)) / sqrt(2)

No feature changes, so this helps in a round that must not train the adapters. An image's digest seeds its views, and
the index records which it had, so that forgetting the image removes them too.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nhlora_hf.distributed import rank, sum_over_processes, world_size
from nhlora_hf.heads.features import Batch
from nhlora_hf.heads.held_out import NewClasses
from nhlora_hf.learning.feature_cache import FeatureCache, with_bar
from nhlora_hf.learning.index import image_keys
from nhlora_hf.learning.training_items import CropAndTurn

VIEWS = 2  # of one image, at most. More gained nothing
# A view's number says how it is made, and is its bit in the index: first those that only crop, then those that turn.
AUGMENTATIONS = [CropAndTurn(turns=False)] * VIEWS + [CropAndTurn(turns=True)] * VIEWS
Features = Callable[[Batch], Tensor]


def add_views(new: NewClasses, cache: FeatureCache, features_of: Features, turns: bool, count: int) -> Tensor:
    """Add up to `count` views to the statistics of a task's images. Returns [images]: the bits of each one's views."""
    sample = new.sample
    indices = cache.balanced_sample(len(sample.rows))
    bits = torch.zeros(len(indices), dtype=torch.int8)
    for view in range(VIEWS):  # every image gets a first view before any gets a second
        bits[: max(count - view * len(indices), 0)] |= 1 << (view + VIEWS if turns else view)
    sample.variation = view_differences(cache, indices, bits, sample.features, features_of)
    new.statistics.add_variation(sample.variation[1])
    return torch.zeros(len(cache), dtype=torch.int8).index_copy(0, indices, bits)


def view_differences(
    cache: FeatureCache, indices: Tensor, bits: Tensor, features: Tensor, features_of: Features
) -> tuple[Tensor, Tensor]:
    """For each view: its image's place in `indices`, and d in the formula.

    Args:
        cache: Has the images.
        indices: [images], in the cache.
        bits: [images]: the views of each.
        features: [images, features]: those of the images themselves.
        features_of: Computes them from a batch.
    """
    places, numbers = ((bits[:, None] >> torch.arange(len(AUGMENTATIONS))) & 1).nonzero().unbind(dim=1)
    differences = features.new_zeros(len(places), features.shape[1])
    if not len(places):
        return places, differences
    keys = image_keys(cache.examples)
    seeds = (keys[indices] if len(keys) else indices)[places] ^ numbers
    for part in with_bar(torch.arange(len(places)).split(cache.batch_size)[rank() :: world_size()], "views"):
        images = indices[places[part]]
        views = [
            AUGMENTATIONS[number](pixels, torch.Generator().manual_seed(seed))
            for pixels, number, seed in zip(
                cache.pixels(images.tolist()), numbers[part].tolist(), seeds[part].tolist(), strict=True
            )
        ]
        hidden = cache.frozen.frozen_blocks(torch.stack(views))
        patches = cache.frozen.patch_features(hidden, cache.height)
        batch = Batch(part.to(hidden.device), cache.labels[images].to(hidden.device), hidden, patches, cache.height)
        differences[part] = (features_of(batch) - features[places[part]]) / 2**0.5
    sum_over_processes(differences)
    return places, differences
