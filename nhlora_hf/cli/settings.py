"""Config keys from a YAML file and from `--key value` flags, checked before anything is loaded."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, get_type_hints

import yaml
from transformers.integrations import get_available_reporting_integrations

from nhlora_hf.bench.registry import get_method
from nhlora_hf.defaults import DEFAULT_BASE
from nhlora_hf.errors import NHLoraError, check_range, check_type, matches, require, require_known, shortlist
from nhlora_hf.text import expand_home
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.tuner.config import PRESETS, NHLoraConfig, option_types

NESTED = "method_args"
PATH_KEYS = ("adapter", "base_model", "dataset", "output_dir", "rehearse")


@dataclass
class ModelKeys:
    base_model: str = DEFAULT_BASE
    image_size: int | None = None
    layers_to_transform: list[int] | None = None
    method: str = "nhlora"
    method_args: dict[str, Any] = field(default_factory=dict)

    def options(self) -> dict[str, Any]:
        return {"layers_to_transform": self.layers_to_transform} | self.method_args

    def config(self) -> NHLoraConfig:
        require(self.method in PRESETS, f"{self.method} runs only on a stream; use `nhlora train`")
        return NHLoraConfig.preset(self.method, **self.options())


@dataclass
class RunKeys:
    """For streams alone."""

    bf16_base: bool = False
    preprocessing: Literal["whole", "centre", "pilot"] = "whole"
    augmentation: Literal["crop_flip"] | None = None


@dataclass
class ColumnKeys:
    format: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    skip_unreadable: bool = False
    bit_depth: int | None = None
    force: bool = False


@dataclass
class DryRun:
    dry_run: bool = False


@dataclass
class StreamKeys:
    dataset: str = ""
    task_column: str | None = None
    task_order: list[str] | None = None
    eval_split: str | None = None
    validation_fraction: float | None = None
    num_tasks: int | None = None
    same_classes: Literal["shares", "rotations"] | None = None
    num_classes: int | None = None
    first_task_classes: int | None = None
    class_order_seed: int | None = 1993
    class_order: list[str] | None = None
    max_train_per_class: int | None = None
    max_eval_per_class: int | None = None
    rehearse_per_class: int | None = None

    def __post_init__(self) -> None:
        require(self.dataset, "no data: pass --dataset with a Hub id or a folder")
        check_range(self, "max_train_per_class max_eval_per_class", 1)
        check_range(self, "rehearse_per_class", 0)
        check_range(self, "class_order_seed", 0, 2**32 - 1)
        if self.task_column is None:
            require(self.num_tasks is not None, "set num_tasks, or task_column")
            require(self.task_order is None, "task_order needs task_column")
            require(not (self.same_classes and self.first_task_classes), "same_classes excludes first_task_classes")
        else:
            for key in ("num_tasks", "num_classes", "first_task_classes", "class_order", "same_classes"):
                require(getattr(self, key) is None, f"task_column decides the tasks; leave out {key}")


class Settings:
    """Values stay text until their key says what they are, so that `1e-3` is a number and a class `007` is not."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    @classmethod
    def read(cls, paths: Iterable[str | Path], flags: list[str], defaults: dict[str, Any] | None = None) -> Self:
        """Each file overrides those before it, and the flags override all."""
        settings = cls(defaults or {})
        for path in paths:
            values = read_yaml(Path(path))
            require(isinstance(values, dict), f"{path} must hold `key: value` lines")
            settings = settings.updated(values)
        return settings.updated(dict(_pairs(flags)))

    def updated(self, changes: dict[str, Any]) -> Self:
        values = dict(self.values)
        for key, value in changes.items():
            if key.startswith(f"{NESTED}."):
                key, value = NESTED, {key.partition(".")[2]: value}
            if key == NESTED:
                value = _typed(key, value or {}, dict[str, Any]) if not isinstance(value, dict) else value
                value = values.get(NESTED, {}) | value
            values[key] = value
        return type(self)(values)

    def _method(self) -> Any:
        """None for NH-LoRA."""
        name = _typed("method", self.values.get("method", ModelKeys.method), str)
        return None if name in PRESETS else get_method(name)

    def require_only(self, *groups: type) -> None:
        known = [key for group in groups for key in _types(group)]
        require_known(self.values, known, "config key", " (see the command's --help)")

    def given(self, group: type) -> dict[str, Any]:
        types = _types(group)
        given = {key: _typed(key, value, types[key]) for key, value in self.values.items() if key in types}
        given |= {key: expand_home(given[key]) for key in PATH_KEYS if given.get(key)}
        if NESTED in given:
            options = _types(method.Options) if (method := self._method()) else option_types()
            require_known(given[NESTED], options, "method_args key")
            given[NESTED] = {key: _typed(key, value, options[key]) for key, value in self.values[NESTED].items()}
        return given

    def training(self) -> dict[str, Any]:
        """Keyword arguments for `ContinualArguments`, known to be accepted."""
        # Quiet logging would turn the bar off.
        given: dict[str, Any] = {"disable_tqdm": False} | getattr(self._method(), "training_defaults", {})
        given |= self.given(ContinualArguments)
        try:
            trackers = ContinualArguments(**given).report_to
        except (ValueError, TypeError) as error:
            raise NHLoraError(str(error)) from error
        missing = sorted(set(trackers) - set(get_available_reporting_integrations())) if trackers else []
        require(not missing, f"report_to names {shortlist(missing)}, which is not an installed tracker")
        return given


def _types(group: type) -> dict[str, Any]:
    hints = get_type_hints(group)
    return {item.name: hints[item.name] for item in fields(group) if item.init}


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            require(keys.count(key) == 1, f"sets {key} twice; keep one")
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    require(path.is_file(), f"no config file at {path}")
    try:
        return yaml.load(path.read_bytes(), _Loader) or {}
    except yaml.YAMLError as error:
        raise NHLoraError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    except NHLoraError as error:
        raise NHLoraError(f"{path} {error}") from error


def leading_flags(words: list[str], groups: Iterable[type]) -> list[str]:
    """The config keys, each with one value, that stand before a command's data or files.

    Args:
        words: Those after the command.
        groups: The command's keys, besides `ContinualArguments`. A switch among them needs no value.
    """
    types = {key: kind for group in (*groups, ContinualArguments) for key, kind in _types(group).items()}
    end = 0
    while end < len(words) - 1 and words[end].startswith("--") and words[end] not in ("--", "--help"):
        flag, following = words[end], words[end + 1]
        is_switch = types.get(flag[2:].replace("-", "_")) in (bool, bool | None)
        is_value = not following.startswith("--") and (not is_switch or isinstance(_readings(following)[0], bool))
        end += 1 + (is_value and "=" not in flag)
    return words[:end]


def _pairs(flags: list[str]) -> list[tuple[str, Any]]:
    """`--key value`, `--key=value`, `--key a b` for a list, and a bare `--key` for true."""
    groups: list[tuple[str, list[str]]] = []
    for flag in flags:
        if flag.startswith("--"):
            key, equals, value = flag[2:].partition("=")
            groups.append((key.replace("-", "_"), [value] if equals else []))
        else:
            require(groups, f"unexpected {flag!r}; options are written --key value")
            groups[-1][1].append(flag)
    return [(key, values if len(values) > 1 else values[0] if values else True) for key, values in groups]


def _typed(key: str, value: Any, annotation: Any) -> Any:
    readings = _readings(value)
    typed = next((reading for reading in readings if matches(reading, annotation)), value)
    check_type(key, typed, annotation)
    return typed


def _readings(value: Any) -> list[Any]:
    """What `value` may mean, the most specific first."""
    if isinstance(value, list):
        return [[_readings(item)[0] for item in value], value]
    if isinstance(value, dict):
        return [{key: _readings(item)[0] for key, item in value.items()}]
    if not isinstance(value, str):
        return [value]
    with contextlib.suppress(yaml.YAMLError):
        if value.startswith(("[", "{")):
            return [*_readings(yaml.load(value, yaml.BaseLoader)), value]
    words = {"true": True, "yes": True, "false": False, "no": False, "null": None, "~": None, "": None}
    scalars: list[Any] = [words[value.lower()]] if value.lower() in words else []
    if re.fullmatch(r"[-+]?\d+", value):
        scalars.append(int(value))
    with contextlib.suppress(ValueError):
        scalars.append(float(value))
    return [*scalars, value, *([scalar] for scalar in [*scalars, value])]
