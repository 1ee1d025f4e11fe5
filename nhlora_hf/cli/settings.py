"""Config keys from a YAML file and from `--key value` flags, checked before anything is loaded."""

import contextlib
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, get_type_hints

import yaml
from transformers.integrations import get_available_reporting_integrations

from nhlora_hf.classifier.base_model import DEFAULT_BASE
from nhlora_hf.errors import NHLoraError, require, require_known, shortlist
from nhlora_hf.fields import check_range, check_type, matches
from nhlora_hf.training.arguments import ContinualArguments
from nhlora_hf.tuner.config import NHLoraConfig, option_types

NESTED = "method_args"


@dataclass
class ModelKeys:
    base_model: str = DEFAULT_BASE
    image_size: int | None = None
    layers_to_transform: list[int] | None = None
    method: str = "nhlora"
    method_args: dict[str, Any] = field(default_factory=dict)

    def config(self) -> NHLoraConfig:
        return NHLoraConfig.preset(self.method, **{"layers_to_transform": self.layers_to_transform} | self.method_args)


@dataclass
class ColumnKeys:
    image_column: str | None = None
    label_column: str | None = None
    skip_unreadable: bool = False


@dataclass
class StreamKeys:
    dataset: str = ""
    task_column: str | None = None
    task_order: list[str] | None = None
    eval_split: str | None = None
    validation_fraction: float | None = None
    num_tasks: int | None = None
    num_classes: int | None = None
    first_task_classes: int | None = None
    class_order_seed: int | None = 1993
    class_order: list[str] | None = None
    max_train_per_class: int | None = None
    max_eval_per_class: int | None = None

    def __post_init__(self) -> None:
        require(self.dataset, "no data: pass --dataset with a Hub id or a folder")
        check_range(self, "max_train_per_class max_eval_per_class", 1)
        check_range(self, "class_order_seed", 0, 2**32 - 1)
        if self.task_column is None:
            require(self.num_tasks is not None, "set num_tasks, or task_column")
            require(self.task_order is None, "task_order needs task_column")
        else:
            for key in ("num_tasks", "num_classes", "first_task_classes", "class_order"):
                require(getattr(self, key) is None, f"task_column decides the tasks; leave out {key}")


class Settings:
    """Values stay text until their key says what they are, so that `1e-3` is a number and a class `007` is not."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    @classmethod
    def read(cls, path: str | None, flags: list[str], defaults: dict[str, Any] | None = None) -> Self:
        values = (defaults or {}) | (_read_yaml(Path(path)) if path else {})
        for key, value in _pairs(flags):
            if key.startswith(f"{NESTED}."):
                nested = _typed(NESTED, values.get(NESTED) or {}, dict[str, Any])
                key, value = NESTED, nested | {key.partition(".")[2]: value}
            values[key] = value
        return cls(values)

    def require_only(self, *groups: type) -> None:
        require_known(self.values, [key for group in groups for key in _types(group)], "config key")

    def given(self, group: type) -> dict[str, Any]:
        types = _types(group)
        given = {key: _typed(key, value, types[key]) for key, value in self.values.items() if key in types}
        if NESTED in given:
            require_known(given[NESTED], option_types(), "method_args key")
            given[NESTED] = {key: _typed(key, value, option_types()[key]) for key, value in given[NESTED].items()}
        return given

    def training(self) -> dict[str, Any]:
        """Keyword arguments for `ContinualArguments`, known to be accepted."""
        # Quiet logging would turn the bar off.
        given: dict[str, Any] = {"disable_tqdm": False} | self.given(ContinualArguments)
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


def _read_yaml(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"no config file at {path}")
    try:
        content = path.read_bytes()
        values = yaml.load(content, yaml.BaseLoader) or {}
        require(isinstance(values, dict), f"{path} must hold `key: value` lines")
        document = yaml.compose(content, yaml.BaseLoader)
        keys = [key.value for key, _ in document.value] if document else []
    except yaml.YAMLError as error:
        raise NHLoraError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    for key in values:
        require(keys.count(key) == 1, f"{path} sets {key} twice; keep one")
    return values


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
