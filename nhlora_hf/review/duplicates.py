"""Near-duplicates: copies of one picture, though resized, saved again or shot a moment apart."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SKETCH_SIDE = 16
MIN_CORRELATION = 0.98  # of two sketches
MAX_DISTANCE = 0.3  # squared, in features, as a share of that between two images of one class
NEIGHBOURS = 3
CHUNK = 512


def sketch(image: Image.Image) -> Tensor:
    """A few grey levels of an RGB image, centred and of length 1."""
    levels = torch.from_numpy(np.array(image.convert("L").resize((SKETCH_SIDE,) * 2, Image.Resampling.BOX), np.float32))
    levels = levels.flatten()
    return F.normalize(levels - levels.mean() + 0.01, dim=0)  # the offset makes plain images alike


def near_duplicates(sketches: Tensor, features: Tensor, variance: float) -> list[list[int]]:
    """Sets of images that are alike in both their pixels and their features.

    Either alone would not do: a fixed camera makes all sketches alike, and a tight class all features.

    Args:
        sketches: [images, levels], from `sketch`.
        features: [images, features].
        variance: The features' total variance within a class.
    """
    from scipy.sparse import coo_array, csgraph  # slow to import, and only `review` needs them

    pairs = []
    for rows in torch.arange(len(sketches)).split(CHUNK):
        correlations = (sketches[rows] @ sketches.T).scatter(1, rows[:, None], -1.0)
        best, others = correlations.topk(min(NEIGHBOURS, len(sketches)), dim=1)
        found = torch.stack([rows[:, None].expand_as(others), others])[:, best >= MIN_CORRELATION]
        distances = (features[found[0]] - features[found[1]]).square().sum(dim=1)
        pairs.append(found[:, distances <= MAX_DISTANCE * 2 * variance + 1e-8])
    first, second = torch.cat(pairs, dim=1).numpy()
    links = coo_array((np.ones(len(first)), (first, second)), shape=(len(sketches),) * 2)
    sets = csgraph.connected_components(links, directed=False)[1]
    return [np.flatnonzero(sets == number).tolist() for number in np.flatnonzero(np.bincount(sets) > 1)]
