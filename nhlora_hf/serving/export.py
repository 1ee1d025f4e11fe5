"""Backbone, routing and head as one ONNX model, for serving without torch."""

import json
import logging
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from nhlora_hf.backbones.precision import Precision
from nhlora_hf.data.preprocessing import preprocess
from nhlora_hf.errors import require, require_extra, require_known
from nhlora_hf.handler import CLASSES_NAME, MODEL_NAME, PROCESSOR_NAME, EndpointHandler, pixel_values
from nhlora_hf.heads.novelty import logits_and_features
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.storage.delivery import whole_folder
from nhlora_hf.tuner.adapter import Adapter

HANDLER_NAME = "handler.py"
REQUIREMENTS = "numpy>=1.26\nonnxruntime>=1.20\npillow>=11\n# For HEIC files, add pi-heif\n"
MAX_BYTES = 1_500_000_000  # past this, the exporter moves the weights to a second file
GOOD_AGREEMENT = 0.99
logger = logging.getLogger(__name__)


class _Served(nn.Module):
    def __init__(self, adapter: Adapter, reject_rate: float | None) -> None:
        super().__init__()
        self.model, self.rejection = adapter.model, Rejection(adapter, reject_rate)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits, features = logits_and_features(self.model, self.rejection.head, pixel_values)
        novelty, rejected = self.rejection(logits, features)
        return logits, logits.softmax(dim=1), rejected, novelty


def export(
    adapter: Adapter,
    processor: Any,
    folder: Path,
    reject_rate: float | None,
    precision: str,
    check_on: Iterable[Tensor] | None,
) -> dict[str, Any]:
    """`adapter` is in float32, and `check_on` holds batches of pixel values."""
    require_known([precision], ["float32", "int8"], "precision for an export")
    if check_on is not None:
        require_extra("checking an export", "onnxruntime")
    require(adapter.config.classes, "this classifier has learnt no class yet")
    size = sum(tensor.nbytes for tensor in adapter.model.state_dict().values())
    require(size <= MAX_BYTES, f"the model takes {size:,} bytes, and one ONNX file is limited to {MAX_BYTES:,}")
    # Two images, as a batch of one would be taken for a constant.
    example = preprocess(processor, Image.new("RGB", (8, 8))).repeat(2, 1, 1, 1).to(adapter.device)
    require(precision != "int8" or example.is_cpu, "int8 is exported from the CPU; move the classifier there")
    with whole_folder(folder) as partial, adapter.measuring():
        served = _Served(adapter, reject_rate).eval()
        served(example)  # refuses an adapter that did not load whole, which tracing would not notice
        with Precision(adapter.backbone).using(precision):
            program = torch.onnx.export(
                served,
                (example,),
                input_names=["pixel_values"],
                output_names=["logits", "scores", "rejected", "novelty"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        rate = adapter.config.reject_rate if reject_rate is None else reject_rate
        program.model.metadata_props.update(reject_rate=str(rate), precision=precision)
        program.save(partial / MODEL_NAME, external_data=False)
        (partial / CLASSES_NAME).write_text(json.dumps(adapter.config.classes, ensure_ascii=False), encoding="utf-8")
        processor.to_json_file(partial / PROCESSOR_NAME)
        _write_handler(processor, partial)
        report: dict[str, Any] = {"bytes": (partial / MODEL_NAME).stat().st_size}
        if check_on is not None:
            report |= _compare(adapter, EndpointHandler(partial), check_on)
        elif precision == "int8":
            logger.warning("the int8 model was not compared with float32; to do so, give some images as --check_on")
    return report


def _write_handler(processor: Any, folder: Path) -> None:
    """Only if it reads images as the processor does, as it does for all that our commands make."""
    config, chance = json.loads((folder / PROCESSOR_NAME).read_bytes()), np.random.default_rng(0)
    images = [Image.fromarray(chance.integers(256, size=(*size, 3), dtype=np.uint8)) for size in [(45, 70), (70, 45)]]
    try:
        for image in images:
            np.testing.assert_allclose(pixel_values(config, image), preprocess(processor, image), atol=1e-4)
    except (AssertionError, KeyError, TypeError):
        logger.warning("no %s is written, as it cannot do what %s does", HANDLER_NAME, type(processor).__name__)
        return
    (folder / HANDLER_NAME).write_bytes(files("nhlora_hf").joinpath(HANDLER_NAME).read_bytes())
    (folder / "requirements.txt").write_text(REQUIREMENTS, encoding="utf-8")


def _compare(adapter: Adapter, exported: EndpointHandler, batches: Iterable[Tensor]) -> dict[str, Any]:
    images, same, change = 0, 0, 0.0
    for pixels in batches:
        exact = adapter.model(pixel_values=pixels.to(adapter.device)).logits.cpu()
        found = torch.from_numpy(np.stack([scored.logits for scored in exported.score(pixels.numpy())]))
        images, same = images + len(pixels), same + int((found.argmax(dim=1) == exact.argmax(dim=1)).sum())
        change = max(change, float((found.softmax(dim=1) - exact.softmax(dim=1)).abs().max()))
    require(images, "check_on holds no image")
    if same < GOOD_AGREEMENT * images:
        logger.warning("the export changes the label of %d of %d images; float32 would not", images - same, images)
    return {"images": images, "agreement": same / images, "largest_change": change}
