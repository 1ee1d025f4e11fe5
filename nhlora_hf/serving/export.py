"""Backbone, routing and head as one ONNX model, for serving without torch."""

import json
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from nhlora_hf.data.preprocessing import PROCESSOR_NAME, preprocess
from nhlora_hf.errors import require
from nhlora_hf.heads.novelty import logits_and_features
from nhlora_hf.serving.rejection import Rejection
from nhlora_hf.storage.delivery import whole_folder
from nhlora_hf.tuner.adapter import Adapter

MODEL_NAME = "model.onnx"
CLASSES_NAME = "classes.json"
MAX_BYTES = 1_500_000_000  # past this, the exporter moves the weights to a second file


class _Served(nn.Module):
    def __init__(self, adapter: Adapter, reject_rate: float | None) -> None:
        super().__init__()
        self.model, self.rejection = adapter.model, Rejection(adapter, reject_rate)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        logits, features = logits_and_features(self.model, self.rejection.head, pixel_values)
        novelty, rejected = self.rejection(logits, features)
        return logits, logits.softmax(dim=1), rejected, novelty


def export(adapter: Adapter, processor: Any, folder: Path, reject_rate: float | None = None) -> None:
    require(adapter.config.classes, "this classifier has learnt no class yet")
    size = sum(tensor.nbytes for tensor in adapter.model.state_dict().values())
    require(size <= MAX_BYTES, f"the model takes {size:,} bytes, and one ONNX file is limited to {MAX_BYTES:,}")
    # Two images, as a batch of one would be taken for a constant.
    example = preprocess(processor, Image.new("RGB", (8, 8))).repeat(2, 1, 1, 1).to(adapter.device)
    with whole_folder(folder) as partial, adapter.measuring():
        served = _Served(adapter, reject_rate).eval()
        served(example)  # refuses an adapter that did not load whole, which tracing would not notice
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
        program.model.metadata_props["reject_rate"] = str(rate)
        program.save(partial / MODEL_NAME, external_data=False)
        (partial / CLASSES_NAME).write_text(json.dumps(adapter.config.classes, ensure_ascii=False), encoding="utf-8")
        processor.to_json_file(partial / PROCESSOR_NAME)
