"""Loading a backbone and its preprocessing, from a transformers or a timm checkpoint. No repository's code is run."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, ViTConfig, ViTModel
from transformers.utils import CONFIG_NAME

from nhlora_hf.backbones.checkpoint import Checkpoint, require_no_dropped_tokens, require_whole
from nhlora_hf.backbones.families import backbone_of, family_of
from nhlora_hf.backbones.signature import require_same_base, signature
from nhlora_hf.defaults import MAX_IMAGE_SIZE, PROCESSOR_NAME
from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.locations import hub_failure, is_hub_id

logger = logging.getLogger(__name__)

TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
TIMM_DEPTHS = {"tiny": 12, "small": 12, "base": 12, "large": 24, "huge": 32}
TIMM_RENAMES = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj.": "embeddings.patch_embeddings.projection.",
    "blocks.": "layers.",
    ".norm1.": ".layernorm_before.",
    ".norm2.": ".layernorm_after.",
    ".attn.proj.": ".attention.o_proj.",
}


def is_timm(stored: dict[str, Any]) -> bool:
    """From the contents of config.json."""
    return "pretrained_cfg" in stored and "architecture" in stored


def load_timm_vit(name: str, stored: dict[str, Any], checkpoint: dict[str, Tensor]) -> Any:
    """Convert a plain timm ViT.

    Args:
        name: Its folder or Hub id.
        stored: The contents of its config.json.
        checkpoint: Its weights, under timm's names.
    """
    require_no_dropped_tokens(name, checkpoint.keys())
    plain = re.fullmatch(rf"vit_({'|'.join(TIMM_HEADS)})_patch\d+_\d+", str(stored["architecture"]))
    unsupported = f"{name} is timm's {stored['architecture']!r:.60}; only plain ViTs load, such as vit_base_patch16_224"
    if plain is None:
        raise NHLoraError(unsupported)
    weights = _converted(checkpoint)
    sizing = (
        "embeddings.patch_embeddings.projection.weight",
        "embeddings.position_embeddings",
        "layers.0.mlp.fc1.weight",
    )
    require_whole(name, [key for key in sizing if key not in weights], [])
    try:
        width, _, _, patch = weights["embeddings.patch_embeddings.projection.weight"].shape
        config = ViTConfig(
            hidden_size=width,
            num_hidden_layers=stored.get("model_args", {}).get("depth", TIMM_DEPTHS[plain[1]]),
            num_attention_heads=stored.get("model_args", {}).get("num_heads", TIMM_HEADS[plain[1]]),
            intermediate_size=len(weights["layers.0.mlp.fc1.weight"]),
            image_size=patch * round((weights["embeddings.position_embeddings"].shape[1] - 1) ** 0.5),
            patch_size=patch,
            layer_norm_eps=1e-6,
            name_or_path=name,
        )
        with torch.device("meta"):
            model = ViTModel(config, add_pooling_layer=False)
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        misshapen = [key for key in shapes if key in weights and weights[key].shape != shapes[key]]
        require_whole(name, shapes.keys() - weights.keys(), misshapen)
        model.load_state_dict(weights, assign=True)
    except (IndexError, RuntimeError) as error:
        raise NHLoraError(unsupported) from error
    require(config.hidden_size % config.num_attention_heads == 0, unsupported)
    return model.eval()


def _converted(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    converted: dict[str, Tensor] = {}
    for key, tensor in weights.items():
        key, tensor = re.sub(r"^norm\.", "layernorm.", key), tensor.float()
        for old, new in TIMM_RENAMES.items():
            key = key.replace(old, new)
        if ".attn.qkv." in key:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            converted |= {key.replace("attn.qkv", f"attention.{role}_proj"): part.clone() for role, part in parts}
        elif not key.startswith(("head.", "pre_logits.")):
            converted[key] = tensor
    return converted


def load_backbone(name: str, revision: str | None = None, announce_head: bool = False, **hub: Any) -> Any:
    """A base model with every weight from its checkpoint. Its config's `_commit_hash` is the commit of a Hub model.

    Args:
        name: A folder, `user/name` or `user/name@revision`.
        revision: The commit that an adapter pinned. Where there is none such, the newest is loaded.
        announce_head: Whether to warn that a trained head is not carried over.
        **hub: Options of the Hub's client, such as `token`.
    """
    try:
        checkpoint = Checkpoint.find(name, revision, hub)
        stored = PreTrainedConfig.get_config_dict(checkpoint.name, revision=checkpoint.commit, **hub)[0]
        if is_timm(stored):
            model = load_timm_vit(checkpoint.name, stored, checkpoint.tensors())
        else:
            model = _load_transformers_model(checkpoint)
    except NHLoraError:
        raise
    except Exception as error:
        advice = "check it, or give another with --base_model"
        is_local = Path(name).expanduser().exists() or isinstance(error, SafetensorError)
        failure = f"{first_line(error)}; {advice}" if is_local else hub_failure(error, advice)
        raise NHLoraError(f"cannot load the base model {name}: {failure}") from error
    model.name_or_path = model.config.name_or_path = checkpoint.name
    model.config._commit_hash = checkpoint.commit
    has_head = any("Classification" in architecture for architecture in stored.get("architectures") or [])
    if announce_head and has_head:
        logger.warning(
            "%s has a trained head of its own. Its %d classes are not carried over: the adapter knows only the "
            "classes that you teach it",
            checkpoint.name,
            model.config.num_labels,
        )
    return model


def _load_transformers_model(checkpoint: Checkpoint) -> Any:
    name = checkpoint.name
    pinned = checkpoint.hub | {"revision": checkpoint.commit or "main", "trust_remote_code": False}
    config = AutoConfig.from_pretrained(name, **pinned)
    family = family_of(config)
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        if checkpoint.is_wrapped():
            model, report = family.load_model(None, config, state_dict=checkpoint.tensors(), **options)
        else:
            model, report = family.load_model(name, config, use_safetensors=True, **pinned, **options)
    except OSError:
        checkpoint.require_safetensors()
        raise
    require_no_dropped_tokens(name, report["unexpected_keys"])
    missing = [key for key in report["missing_keys"] if not key.endswith("mask_token")]  # only pre-training reads it
    require_whole(name, missing, [key for key, *_ in report["mismatched_keys"]])
    return model


def whole_image_processor(backbone: Any, image_size: int | None) -> Any:
    """The backbone's own normalisation, after a bicubic resize of the whole image.

    Args:
        backbone: A base model, with or without a classification head.
        image_size: The side of the resized image; by default, the backbone's own.
    """
    own = base_processor(backbone)
    config = getattr(backbone.config, "vision_config", backbone.config)
    patch = config.patch_size
    if image_size is None:
        image_size = (own.crop_size if own.do_center_crop else own.size).get("height") or config.image_size
        image_size -= image_size % patch  # some checkpoints, such as SigLIP's patch14-384, leave a margin unread
    require(
        patch <= image_size <= MAX_IMAGE_SIZE and image_size % patch == 0,
        f"image_size must be a multiple of the patch size, {patch}, up to {MAX_IMAGE_SIZE}; not {image_size}",
    )
    size = {"height": image_size, "width": image_size}
    whole = {"size": size, "do_resize": True, "do_center_crop": False, "resample": Image.Resampling.BICUBIC}
    return type(own).from_dict(own.to_dict() | whole)


def base_processor(backbone: Any) -> Any:
    """The image processor of a base model's own checkpoint, which may crop."""
    name = backbone.config.name_or_path
    require(name, "this base model was not loaded from a checkpoint, so it has no preprocessing; pass a processor")
    try:
        return _own_processor(backbone.config)
    except (OSError, ValueError) as error:
        advice = f"the base model needs a sound {PROCESSOR_NAME}"
        failure = f"{first_line(error)}; {advice}" if Path(name).exists() else hub_failure(error, advice)
        raise NHLoraError(f"cannot load the preprocessing of {name}: {failure}") from error


def _own_processor(config: Any) -> Any:
    name, revision = config.name_or_path, getattr(config, "_commit_hash", None)
    stored = PreTrainedConfig.get_config_dict(name, revision=revision)[0]
    if not is_timm(stored):
        return family_of(config).load_processor(name, revision)
    scaling = {f"image_{key}": stored["pretrained_cfg"].get(key, [0.5] * 3) for key in ("mean", "std")}
    return transformers.ViTImageProcessorPil(size={"height": config.image_size, "width": config.image_size}, **scaling)


def pin_commit(model: Any) -> str | None:
    """Set the config's `_commit_hash` as `load_backbone` does, and return it. It is None for a local model."""
    if not hasattr(model.config, "_commit_hash"):
        model.config._commit_hash = _cached_commit(model)
    return model.config._commit_hash


def _cached_commit(model: Any) -> str | None:
    name = model.name_or_path
    if not is_hub_id(name) or Path(name).exists():
        return None
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    snapshots = sorted({path.parent for path in repository.glob("snapshots/*/*.safetensors")})
    if len(snapshots) == 1:
        return snapshots[0].name
    # Several revisions have been downloaded, and only the weights tell which this is.
    main = try_to_load_from_cache(name, CONFIG_NAME)
    snapshots.sort(key=lambda snapshot: str(snapshot / CONFIG_NAME) != main)
    for snapshot in snapshots:
        with suppress(NHLoraError), torch.random.fork_rng(devices=[]):
            cached = backbone_of(load_backbone(str(snapshot)))
            require_same_base(signature(cached), signature(backbone_of(model)), name, name)
            return snapshot.name
    return None
