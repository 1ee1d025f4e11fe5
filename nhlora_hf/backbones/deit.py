"""Distilled DeiT (Touvron et al., 2021): a ViT with a distillation token after the class token."""

from nhlora_hf.backbones.vit import ViT


class DeiT(ViT):
    wrapped_as = "deit"
    special_tokens = 2
