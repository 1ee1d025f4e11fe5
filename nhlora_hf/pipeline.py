"""`pipeline("image-classification", adapter)`, with the loading and the preprocessing of `Classifier`.

transformers alone would load the base model's classification head and image processor, and decode files in its own way.
This module is imported with `transformers.pipelines`, so it imports the rest of the package only for an adapter.
"""

import base64
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import httpx
from transformers import AutoImageProcessor
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.pipelines.image_classification import ClassificationFunction, ImageClassificationPipeline
from transformers.utils import find_adapter_config_file

from nhlora_hf.errors import NHLoraError, first_line, require, shorten, shortlist

TASK = "image-classification"
HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
# What `pipeline` passes to every model class. No repository's own code is ever run, so two of them have nothing to do.
ALWAYS_PASSED = ("_from_pipeline", "trust_remote_code", "code_revision")


def register() -> None:
    """Put our classes in front of transformers' own. `register_pipeline` would warn that the task exists."""
    entry = PIPELINE_REGISTRY.supported_tasks[TASK]
    if entry["impl"] in (
        ImageClassificationPipeline,
        f"{ImageClassificationPipeline.__module__}.ImageClassificationPipeline",
    ):
        PIPELINE_REGISTRY.supported_tasks[TASK] = entry | {"impl": NHLoraPipeline, "pt": (StoredAdapter, *entry["pt"])}


@dataclass
class StoredAdapter:
    """The model class that `pipeline` tries first. It declines any other model with a `ValueError`.

    `pipeline` takes every error here for such a refusal. So the adapter is only found here, and is loaded afterwards.
    """

    name: str
    revision: str | None
    subfolder: str
    hub: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def from_pretrained(cls, name: str, **options: Any) -> Self:
        options |= options.pop("adapter_kwargs", None) or {}
        hub = {key: value for key in HUB_OPTIONS if (value := options.pop(key, None))}
        revision, subfolder = options.pop("revision", None), options.pop("subfolder", "")
        revision = getattr(revision, "initial", revision)  # `pipeline` has resolved it, but in the base's repository
        path = find_adapter_config_file(name, revision=revision, subfolder=subfolder, **hub)
        if path is None or json.loads(Path(path).read_bytes()).get("peft_type") != "NHLORA":
            raise ValueError(f"{name} is not an NH-LoRA adapter")
        given = {key: value for key, value in options.items() if key not in ALWAYS_PASSED and value is not None}
        return cls(name, revision, subfolder, hub, given)

    @property
    def device(self) -> Any:
        """`pipeline` asks for it under a `device_map`. None leaves the choice to the pipeline."""
        placement = self.options.get("device_map")
        if isinstance(placement, dict):
            return placement.get("")
        return None if placement in ("auto", "balanced", "balanced_low_0", "sequential") else placement

    def load(self) -> Any:
        from nhlora_hf.classifier.loading import load_model
        from nhlora_hf.defaults import INFERENCE_FILES
        from nhlora_hf.tuner.state import StateSource

        unknown = sorted(self.options.keys() - {"dtype", "device_map"})
        require(
            not unknown,
            f"an NH-LoRA pipeline cannot follow {shortlist(unknown)}; leave it out, or load the model with "
            "PeftModel.from_pretrained and pass that",
        )
        placement = self.options.get("device_map")
        require(not isinstance(placement, dict) or set(placement) == {""}, "NH-LoRA runs on one device; pass `device`")
        model: Any
        if Path(self.name).is_dir():
            model = load_model(Path(self.name, self.subfolder), None, **self.hub)[0]
        elif not self.hub and not self.subfolder:
            model = load_model(f"{self.name}@{self.revision}" if self.revision else self.name, None)[0]
        else:
            files = [Path(self.subfolder, name).as_posix() for name in INFERENCE_FILES]
            snapshot = Path(snapshot_download(self.name, revision=self.revision, allow_patterns=files, **self.hub))
            model = load_model(snapshot / self.subfolder, None, **self.hub)[0]
            state = StateSource.stored(self.name, self.subfolder or None, self.hub | {"revision": snapshot.name})
            model.active_peft_config.state_source = state
        dtype = self.options.get("dtype", "auto")
        if dtype != "auto":
            for name, weight in model.named_parameters():
                if "nhlora_" not in name:  # the adapter stays in float32, as under PEFT
                    weight.data = weight.data.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model.eval()

    def is_base_processor(self, processor: Any, model: Any) -> bool:
        """Given an adapter's name and no processor, `pipeline` loads the base model's by itself."""
        from nhlora_hf.learning.boundaries import same_view

        if processor is None:
            return False
        try:
            own = AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False, **self.hub)
        except (OSError, ValueError, ImportError):
            return False
        return same_view(processor, own)


class NHLoraPipeline(ImageClassificationPipeline):
    """Image classification with an NH-LoRA adapter. For any other model, it builds transformers' own pipeline."""

    _load_image_processor = None  # optional: the adapter has its own, and the base model's may need torchvision

    def __new__(cls, model: Any = None, **options: Any) -> Any:
        if model is None or isinstance(model, StoredAdapter) or _has_adapter(model):
            return super().__new__(cls)
        if options.get("image_processor") is None:  # `pipeline` would have raised, had we not made it optional
            if model.name_or_path:
                AutoImageProcessor.from_pretrained(model.name_or_path, trust_remote_code=False)  # for its own error
            raise ValueError("no image processor could be loaded for this model; pass one as image_processor")
        return ImageClassificationPipeline(model=model, **options)

    def __init__(self, model: Any, image_processor: Any = None, **options: Any) -> None:
        from nhlora_hf.learning.boundaries import default_processor, kept_processor, require_same_view

        if isinstance(model, StoredAdapter):
            stored, model = model, model.load()
            if stored.is_base_processor(image_processor, model):
                image_processor = None
        require(_active_config(model).classes, "this adapter has learnt no class yet")
        if image_processor is not None:
            require_same_view(model, image_processor)
        self._processors: dict[bytes | None, Any] = {}
        own = kept_processor(model) or image_processor or default_processor(model)
        super().__init__(model=model, image_processor=own, **options)

    def check_model_type(self, supported_models: Any) -> None:
        """The adapter gives any backbone a head."""

    def preprocess(self, image: Any, timeout: float | None = None) -> dict[str, torch.Tensor]:
        from nhlora_hf.data.images import open_image
        from nhlora_hf.data.preprocessing import jpeg_side, preprocess

        processor = self._processor()
        name, source = _fetched(image, timeout) if isinstance(image, str) else ("the image", image)
        return {"pixel_values": preprocess(processor, open_image(source, name, jpeg_side(processor)))[None]}

    def _processor(self) -> Any:
        """That of the active adapter, which `set_adapter` may have changed."""
        from nhlora_hf.learning.boundaries import kept_processor

        content = _active_config(self.model).preprocessing
        if content not in self._processors:
            self._processors[content] = kept_processor(self.model) or self.image_processor
        return self._processors[content]

    def _forward(self, model_inputs: Any) -> Any:
        if _active_config(self.model).normal_class is None:
            return super()._forward(model_inputs)
        from nhlora_hf.serving.rejection import Rejection
        from nhlora_hf.tuner.adapter import Adapter

        output = self.model(**model_inputs, output_features=True)
        return {"logits": output.logits} | Rejection(Adapter(self.model))(output)

    def postprocess(self, model_outputs: Any, function_to_apply: Any = None, top_k: int = 5) -> Any:
        """With several labels or a normal class, each entry gets the further key that the server gives it."""
        from nhlora_hf.tuner.adapter import Adapter

        config = _active_config(self.model)
        usual = ClassificationFunction.SIGMOID if config.multi_label else ClassificationFunction.SOFTMAX
        # transformers would take the sigmoid for an adapter that knows one class.
        top = super().postprocess(model_outputs, function_to_apply or usual, top_k)
        if config.multi_label:
            scores, thresholds = model_outputs["logits"][0].float().sigmoid(), Adapter(self.model).head.thresholds
            applies = dict(zip(config.classes, (scores >= thresholds.cpu()).tolist(), strict=True))
            return [entry | {"applies": applies[entry["label"]]} for entry in top]
        if config.normal_class is None:
            return top
        from nhlora_hf.handler import UNKNOWN_DEFECT

        anomaly = float(model_outputs["anomaly"])
        top = [{"label": UNKNOWN_DEFECT, "score": anomaly}] if model_outputs["rejected"] else top
        return [entry | {"anomaly": anomaly} for entry in top]

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        return self.model.push_to_hub(repo_id, **options)


def _has_adapter(model: Any) -> bool:
    return any(own.peft_type == "NHLORA" for own in getattr(model, "peft_config", {}).values())


def _active_config(model: Any) -> Any:
    return model.peft_config[model.classifier.active_adapters[0]]


def _fetched(text: str, timeout: float | None) -> tuple[str, str | bytes]:
    """A name for errors, and the undecoded file behind a URL, a path or base64."""
    if text.startswith(("http://", "https://")):
        name = shorten(text.partition("?")[0])  # the query may hold a signature
        try:
            response = httpx.get(text, timeout=timeout, follow_redirects=True)
        except httpx.HTTPError as error:
            raise NHLoraError(f"cannot fetch {name} ({first_line(error)})") from error
        require(response.is_success, f"cannot fetch {name} (the server answered {response.status_code})")
        return name, response.content
    path = os.path.expanduser(text)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113  # unlike Path.is_file, it takes base64 that is too long for a name
        return text, path
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return "the base64 image", base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise NHLoraError(f"{shorten(text, 120)} is no file, URL or base64 image") from error
