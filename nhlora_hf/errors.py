"""Errors that the command line prints as one line, and the checks of arguments that raise them."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from importlib.util import find_spec
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

MAX_QUOTED = 400  # characters of one name, path or borrowed message


class NHLoraError(ValueError):
    """A problem that the user can fix. The message names the cause and the way out."""


class TrainingInterruptedError(RuntimeError):
    """Training stopped on SIGTERM, after saving what `resume` needs."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise NHLoraError(message)


def require_known(names: Iterable[str], known: Collection[str], kind: str, ending: str = "") -> None:
    for name in names:
        if name not in known:
            close = get_close_matches(str(name), known, n=1) or [key for key in known if name in key.split("_")]
            hint = f"did you mean {close[0]!r}?" if close else f"choose from {shortlist(known)}"
            raise NHLoraError(f"unknown {kind} {shorten(repr(name))}; {hint}{ending}")


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    missing = shortlist([name for name in modules if find_spec(name) is None])
    require(not missing, f"{purpose} needs {missing}; install this package with its extra, as nhlora-hf[{extra}]")


@contextmanager
def as_user_error(problem: str, *kinds: type[Exception], advice: str = "") -> Iterator[None]:
    """Turn an error of one of these kinds into ours, which reads `problem (cause); advice`."""
    try:
        yield
    except kinds as error:
        raise NHLoraError(f"{problem} ({first_line(error)}){advice and '; '}{advice}") from error


def shortlist(items: Collection[str], limit: int = 12) -> str:
    listed = ", ".join(map(shorten, list(items)[:limit]))
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"


def first_line(error: BaseException) -> str:
    return shorten(str(error).strip().partition("\n")[0]) or type(error).__name__


def shorten(text: str, limit: int = MAX_QUOTED) -> str:
    """Leave out the middle of a long text, since a path ends in its name and a message in its advice."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-(limit // 2) :]}"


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
