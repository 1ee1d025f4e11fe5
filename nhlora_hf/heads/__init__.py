"""Heads: from an image's features to class scores, fitted from class statistics alone."""

from nhlora_hf.heads.base import Head, HeadSettings
from nhlora_hf.heads.lda import register_head
from nhlora_hf.heads.statistics import ClassStatistics

__all__ = ["ClassStatistics", "Head", "HeadSettings", "register_head"]
