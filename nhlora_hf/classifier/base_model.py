"""Loading a backbone and its preprocessing. No repository's own code is ever run."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from transformers import AutoConfig, AutoImageProcessor, AutoModel, CLIPVisionModel, PreTrainedConfig

from nhlora_hf.classifier.timm_vit import is_timm, load_timm_vit
from nhlora_hf.data.feed import require_one_size
from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.hub.folder import PROCESSOR_NAME, read_json
from nhlora_hf.locations import require_hub_id
from nhlora_hf.tuner.backbones import check_supported

DEFAULT_BASE = "facebook/dinov2-small"
MAX_IMAGE_SIZE = 1024
logger = logging.getLogger(__name__)


def load_backbone(name: str, revision: str | None = None, announce_head: bool = False) -> Any:
    if Path(name).exists():
        name = str(Path(name).resolve())  # the adapter records it, and must load from any directory
    else:
        require_hub_id(name, "base model")
    options = {"revision": revision, "trust_remote_code": False}
    try:
        stored = PreTrainedConfig.get_config_dict(name, revision=revision)[0]
        if is_timm(stored):
            return load_timm_vit(name, stored, revision)
        config = AutoConfig.from_pretrained(name, **options)
        if config.model_type == "clip":
            config = config.vision_config
        check_supported(config.model_type)
        extras = {"add_pooling_layer": False} if config.model_type == "vit" else {}
        kind = CLIPVisionModel if config.model_type == "clip_vision_model" else AutoModel
        model = kind.from_pretrained(name, dtype=torch.float32, use_safetensors=True, **options, **extras)
    except NHLoraError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise NHLoraError(f"cannot load the base model {name} ({first_line(error)}); check its name") from error
    if announce_head and any("Classification" in architecture for architecture in config.architectures or []):
        logger.warning(
            "%s has a trained head of its own. Its %d classes are not carried over: the adapter knows only the "
            "classes that you teach it",
            name,
            config.num_labels,
        )
    return model


def whole_image_processor(backbone: Any, image_size: int | None) -> Any:
    """The backbone's own normalisation, after a bicubic resize of the whole image."""
    name, patch = backbone.config.name_or_path, backbone.config.patch_size
    try:
        own = _own_processor(name, backbone.config.image_size)
    except (OSError, ValueError) as error:
        raise NHLoraError(f"cannot load the preprocessing of {name} ({first_line(error)})") from error
    if image_size is None:
        image_size = (own.crop_size if own.do_center_crop else own.size).get("height") or backbone.config.image_size
    require(
        patch <= image_size <= MAX_IMAGE_SIZE and image_size % patch == 0,
        f"image_size must be a multiple of the patch size, {patch}, up to {MAX_IMAGE_SIZE}; not {image_size}",
    )
    size = {"height": image_size, "width": image_size}
    whole = {"size": size, "do_resize": True, "do_center_crop": False, "resample": Image.Resampling.BICUBIC}
    return type(own).from_dict(own.to_dict() | whole)


def _own_processor(name: str, side: int) -> Any:
    stored = PreTrainedConfig.get_config_dict(name)[0]
    if not is_timm(stored):
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False, backend="pil")
    scaling = {f"image_{key}": stored["pretrained_cfg"].get(key, [0.5] * 3) for key in ("mean", "std")}
    return transformers.ViTImageProcessorPil(size={"height": side, "width": side}, **scaling)


def saved_processor(folder: Path) -> Any:
    path = folder / PROCESSOR_NAME
    fields = read_json(path)
    sizes = [fields.get(key) for key in ("size", "crop_size", "pad_size")]
    sides = [side for size in sizes for side in (size.values() if isinstance(size, dict) else [size])]
    require(
        all(side is None or (isinstance(side, int) and 0 < side <= MAX_IMAGE_SIZE) for side in sides),
        f"{path} declares an image size outside 1 to {MAX_IMAGE_SIZE}",
    )
    kind = str(fields.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    require(
        kind.endswith("ImageProcessor") and hasattr(transformers, f"{kind}Pil"),
        f"{path} names {kind!r:.40}, which is not one of transformers' image processors",
    )
    try:
        processor = getattr(transformers, f"{kind}Pil").from_dict(fields)
        require_one_size(processor)
    except Exception as error:
        raise NHLoraError(f"{path} is damaged ({first_line(error)}); copy or download the adapter again") from error
    return processor
