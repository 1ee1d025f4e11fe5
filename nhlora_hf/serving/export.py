"""Backbone, routing and head as one ONNX model, for serving without torch."""

import json
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
from nhlora_hf.handler import (
    CLASSES_NAME,
    HANDLER_NAME,
    MANIFEST_NAME,
    MODEL_NAME,
    PROCESSOR_NAME,
    REQUIREMENTS_NAME,
    EndpointHandler,
    Model,
    Parameters,
    export_id,
    pixel_values,
)
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.storage.delivery import atomic_directory
from nhlora_hf.storage.privacy import image_counts
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import StateUnreachableError

REQUIREMENTS = "numpy>=1.26\nonnxruntime>=1.20\npillow>=11\n# For HEIC files, add pillow-heif\n"
MAX_BYTES = 1_500_000_000  # past this, the exporter moves the weights to a second file
GOOD_AGREEMENT = 0.99
logger = logging.getLogger(__name__)


class _Served(nn.Module):
    def __init__(self, adapter: Adapter, reject_rate: float | None) -> None:
        super().__init__()
        self.model, self.rejection = adapter.model, Rejection(adapter, reject_rate)

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        output = self.model(pixel_values=pixel_values, output_features=True)
        scores = output.logits.sigmoid() if self.rejection.config.multi_label else output.logits.softmax(dim=1)
        heat = {} if output.heat is None else {"heat_map": output.heat}
        return {"logits": output.logits, "scores": scores} | self.rejection(output) | heat


def onnx_program(adapter: Adapter, example: Tensor, precision: str, reject_rate: float | None = None) -> Any:
    """The adapter, which is in float32, as ONNX. Its batch size is 1 for one `example` image, and free for more."""
    size = sum(tensor.nbytes for tensor in adapter.model.state_dict().values())
    require(size <= MAX_BYTES, f"the model takes {size:,} bytes, and one ONNX file is limited to {MAX_BYTES:,}")
    adapter.model.forward.verify(adapter.name)  # tracing would not notice an adapter that did not load whole
    with torch.no_grad(), _quiet_exporter():
        copy = adapter.working_copy()
        copy.fold_lone_slots()
        Precision(copy.backbone).set(precision)
        served = _Served(copy, reject_rate).eval()
        program = torch.onnx.export(
            served,
            (example,),
            input_names=["pixel_values"],
            output_names=list(served(example)),
            dynamic_shapes=({0: "batch"},) if len(example) > 1 else None,
            verbose=False,
        )
    assert program is not None
    _remove_provenance(program.model)
    return program


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Its remarks are about torch's own code, and about operators that we do not use."""
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        exporter.setLevel(level)


def model_config(adapter: Adapter, processor: Any) -> dict[str, Any]:
    """What a `handler.Model` needs beside its graph and its classes."""
    # A processor keeps whatever keys its own file had, and some tools save the folder that it came from.
    config = {key: own for key, own in json.loads(processor.to_json_string()).items() if "name_or_path" not in key}
    config |= Rejection(adapter).settings()
    return config if _handler_agrees(processor, config) else config | {"needs_processor": True}


def export(
    adapter: Adapter,
    processor: Any,
    folder: Path,
    reject_rate: float | None,
    precision: str,
    check_on: tuple[Model, Iterable[np.ndarray]] | None,
    force: bool = False,
) -> dict[str, Any]:
    """`adapter` is in float32, and `check_on` has it as a `Model`, with batches of pixel values."""
    require_known([precision], ["float32", "int8"], "precision for an export")
    require(
        precision != "int8" or check_on is not None or force,
        "int8 can change labels, so it must be compared with float32: give some images as --check_on, or pass --force "
        "to export it unchecked",
    )
    require_extra("export", "exporting", "onnxscript", "onnxruntime")
    require(adapter.config.classes, "this classifier has learnt no class yet")
    example = preprocess(processor, Image.new("RGB", (8, 8))).repeat(2, 1, 1, 1).to(adapter.device)
    require(precision != "int8" or example.is_cpu, "int8 is exported from the CPU; move the classifier there")
    with atomic_directory(folder) as partial, adapter.eval_no_grad():
        program = onnx_program(adapter, example, precision, reject_rate)
        rate = adapter.config.reject_rate if reject_rate is None else reject_rate
        program.model.metadata_props.update(reject_rate=str(rate), precision=precision, has_export_id="true")
        program.save(partial / MODEL_NAME, external_data=False)
        _write_companions(adapter, processor, partial)
        report: dict[str, Any] = {"bytes": (partial / MODEL_NAME).stat().st_size}
        if check_on is not None:
            report |= _compare(check_on[0], EndpointHandler(partial), check_on[1], force)
    return report


def _remove_provenance(model: Any) -> None:
    """The exporter annotates the graph with stack traces, which hold this machine's paths."""
    for graph in (model.graph, *model.functions.values()):
        nodes = list(graph.all_nodes())
        values = [value for node in nodes for value in (*node.inputs, *node.outputs) if value is not None]
        for part in (graph, *nodes, *values):
            part.metadata_props.clear()
            part.doc_string = None


def _write_companions(adapter: Adapter, processor: Any, folder: Path) -> None:
    """The files beside the model. The preprocessing holds a digest of the model, the classes and itself."""
    classes, config = list(adapter.config.classes), model_config(adapter, processor)
    if config.get("needs_processor"):
        logger.warning("no %s is written, as it cannot do what %s does", HANDLER_NAME, type(processor).__name__)
    else:
        (folder / HANDLER_NAME).write_bytes(files("nhlora_hf").joinpath(HANDLER_NAME).read_bytes())
        (folder / REQUIREMENTS_NAME).write_text(REQUIREMENTS, encoding="utf-8")
    config["export_id"] = export_id((folder / MODEL_NAME).read_bytes(), classes, config)
    try:
        counts = image_counts(adapter.config)
    except StateUnreachableError:
        counts = None
    manifest = {"export_id": config["export_id"], "image_counts": counts}
    (folder / CLASSES_NAME).write_text(json.dumps(classes, ensure_ascii=False), encoding="utf-8")
    (folder / PROCESSOR_NAME).write_text(json.dumps(config, indent=2), encoding="utf-8")
    (folder / MANIFEST_NAME).write_text(json.dumps(manifest), encoding="utf-8")


def _handler_agrees(processor: Any, config: dict[str, Any]) -> bool:
    """Whether the handler prepares images as the processor does. It does for all that our commands make."""
    chance = np.random.default_rng(0)
    images = [Image.fromarray(chance.integers(256, size=(*size, 3), dtype=np.uint8)) for size in [(45, 70), (70, 45)]]
    try:
        for image in images:
            np.testing.assert_allclose(pixel_values(config, image), preprocess(processor, image), atol=1e-4)
    except (AssertionError, KeyError, TypeError):
        return False
    return True


def _compare(exact: Model, exported: Model, batches: Iterable[np.ndarray], force: bool) -> dict[str, Any]:
    images, same, change = 0, 0, 0.0
    parameters = Parameters(top_k=len(exact.classes))
    for pixels in batches:
        for pair in zip(exact.score(pixels), exported.score(pixels), strict=True):
            lines = [parameters.answer(exported, scored) for scored in pair]
            first, second = ({entry["label"]: entry["score"] for entry in line["top"]} for line in lines)
            answers = [{entry["label"] for entry in line.get("labels", [line])} for line in lines]
            images, same = images + 1, same + (answers[0] == answers[1])
            anomalies = abs(lines[0].get("anomaly", 0) - lines[1].get("anomaly", 0))
            change = max(change, anomalies, *(abs(first[name] - second[name]) for name in first))
    require(images, "check_on holds no image")
    require(
        force or same >= GOOD_AGREEMENT * images,
        f"the export changes the label of {images - same} of {images} images, and {1 - GOOD_AGREEMENT:.0%} is the "
        "limit, so nothing was saved; export with --precision float32, or pass --force to keep it",
    )
    return {"images": images, "agreement": same / images, "largest_change": change}
