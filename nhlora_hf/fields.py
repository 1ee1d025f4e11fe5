"""Type checks for dataclasses that are filled from YAML, JSON or the command line."""

import math
from collections.abc import Iterable
from dataclasses import fields
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from nhlora_hf.errors import require


def matches(value: object, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(matches(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(matches(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(
            matches(key, arguments[0]) and matches(item, arguments[1]) for key, item in value.items()
        )
    if is_typeddict(annotation):
        hints = get_type_hints(annotation).items()
        return (
            isinstance(value, dict)
            and annotation.__required_keys__ <= value.keys()
            and all(matches(value[key], hint) for key, hint in hints if key in value)
        )
    if annotation is float:
        return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
    if annotation is int:
        return isinstance(value, int) and not isinstance(value, bool)
    return annotation is Any or isinstance(value, origin or annotation)


def check_type(name: str, value: object, annotation: Any) -> None:
    expected = annotation.__name__ if type(annotation) is type else str(annotation).replace("typing.", "")
    require(matches(value, annotation), f"{name} must be {expected.removeprefix('Literal')}, not {value!r:.60}")


def check_types(instance: Any, names: Iterable[str] | None = None) -> None:
    annotations = {field.name: field.type for field in fields(instance)}
    for name in annotations if names is None else names:
        check_type(name, getattr(instance, name), annotations[name])


def check_range(instance: object, names: str, low: float, high: float = math.inf) -> None:
    for name in names.split():
        value = getattr(instance, name)
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        require(value is None or low <= value <= high, f"{name} must be {bounds}, not {value}")
