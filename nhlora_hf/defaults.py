"""Defaults that `--help` shows, which it must know without importing torch."""

DEFAULT_BASE = "facebook/dinov2-small"
