"""Backbones: all that depends on a vision transformer's module names, token layout and pooling."""

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.backbones.families import register_backbone

__all__ = ["Backbone", "register_backbone"]
