"""Peak memory and time of `review` on many images, without the backbone's passes over them.

The images are small files of noise. Their features are drawn at random, at the width of the default model.
"""

import argparse
import resource
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nhlora_hf import Classifier
from nhlora_hf.classifier import reviewing
from nhlora_hf.review.whitening import BATCH_SIZE, read_known
from nhlora_hf.tuner.adapter import Adapter

CLASSES = 100
WRONG_EVERY = 101  # images
COPIED_EVERY = 53


def picture(kind: int, seed: int) -> Image.Image:
    """Noise, whose first pixel holds its true class."""
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    pixels[0, 0, 0] = kind
    return Image.fromarray(pixels)


def write_images(folder: Path, count: int) -> None:
    for number in range(count):
        original = number - 1 if number % COPIED_EVERY == 1 else number
        kind = original % CLASSES
        label = (kind + 1) % CLASSES if original % WRONG_EVERY == 0 else kind
        (folder / f"c{label}").mkdir(parents=True, exist_ok=True)
        picture(kind, original).save(folder / f"c{label}/{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the images, which a later run reuses, and the page")
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--unlabeled", action="store_true")
    options = parser.parse_args()
    photos, adapter = options.folder / f"images-{options.images}", options.folder / "adapter"
    if not photos.exists():
        write_images(photos, options.images)
    if not adapter.exists():
        first = {name: [picture(0, 10 * number + n) for n in range(10)] for number, name in enumerate("ab")}
        Classifier.create().learn(first, adapter, effort="head")
    classifier = Classifier.load(adapter)
    stored = read_known(Adapter(classifier.model)).statistics
    spread, generator = stored.variance().sqrt(), torch.Generator().manual_seed(0)
    centres = stored.means[0] + spread * torch.randn(CLASSES, len(spread), generator=generator)

    def features(image: Image.Image) -> Tensor:
        generator.manual_seed(int.from_bytes(image.tobytes()[1:8]))
        return centres[image.tobytes()[0]] + spread * torch.randn(len(spread), generator=generator)

    def drawn_batches(adapter: Adapter, processor: Any, images: Iterable[Image.Image]) -> Iterator[Tensor]:
        drawn = map(features, images)
        while batch := list(islice(drawn, BATCH_SIZE)):
            yield torch.stack(batch).to(adapter.device)

    output = options.folder / f"review-{options.images}-{'unlabeled' if options.unlabeled else 'labelled'}"
    start = time.process_time()
    with patch.object(reviewing, "feature_batches", drawn_batches):
        found = classifier.review(photos, output, unlabeled=options.unlabeled, max_images=10)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
    print(f"{found['images']:,} images: {time.process_time() - start:.0f} s of CPU time, {peak:.2f} GB at the peak")
    print({key: len(found[key]) for key in ("suspects", "duplicates", "groups")})


if __name__ == "__main__":
    main()
