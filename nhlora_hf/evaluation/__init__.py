"""Measuring a method, and reporting on runs."""

from importlib import import_module
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """`metrics` is public, but loads the `evaluate` library, which nothing else needs."""
    if name != "metrics":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.metrics")
