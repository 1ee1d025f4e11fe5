"""The original vision transformer (Dosovitskiy et al., 2021), whose module names are `Backbone`'s defaults."""

from typing import Any, ClassVar

from nhlora_hf.backbones.base import Backbone


class ViT(Backbone):
    load_options: ClassVar[dict[str, Any]] = {"add_pooling_layer": False}  # many checkpoints have no such weights
