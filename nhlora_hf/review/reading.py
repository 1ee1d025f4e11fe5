"""What an adapter makes of some images, and what it has kept of its classes."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.heads.calibration import chosen_gain
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.state import read_state
from nhlora_hf.review.whitening import StoredClasses
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.forward import NHLoraOutput

BATCH_SIZE = 32


def scored_batches(adapter: Adapter, processor: Any, images: Iterable[Image.Image]) -> Iterator[NHLoraOutput]:
    """The model's output for each batch, on the adapter's device. Iterate under `eval_no_grad`."""
    pixels = (preprocess(processor, image) for image in images)
    while batch := list(islice(pixels, BATCH_SIZE)):
        yield adapter.model(pixel_values=torch.stack(batch).to(adapter.device), output_features=True)


def read_features(adapter: Adapter, processor: Any, images: Iterable[Image.Image]) -> Tensor:
    """[images, features], on the CPU."""
    with adapter.eval_no_grad():
        return torch.cat([output.features.cpu() for output in scored_batches(adapter, processor, images)])


def read_known(adapter: Adapter) -> StoredClasses:
    """A copy of the stored statistics."""
    state, settings = read_state(adapter), adapter.head.settings
    statistics = ClassStatistics(**{name: tensor.cpu() for name, tensor in vars(state.statistics).items()})
    return StoredClasses(
        adapter.config.row_names, statistics, settings, chosen_gain(state.confidence.gain_losses, settings)
    )
