"""`NHLoraConfig`: the method's options, and the live structure of one adapter."""

import enum
import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self

from peft import PeftConfig
from peft.utils import CONFIG_NAME

from nhlora_hf.errors import require, require_known
from nhlora_hf.fields import check_range, check_type, check_types
from nhlora_hf.locations import locate_base
from nhlora_hf.tuner.state import ContinualState, StateSource

FORMAT_VERSION = 2
ROLES = ("q", "v", "mlp")
MAX_CLASSES = 100_000
MAX_PARAMETERS = 2**29

PRESETS: dict[str, dict[str, Any]] = {
    "nhlora": {},
    "nhlora_paper": {
        "task_local_loss": False,
        "head": "learnt",
        "router": "learnt",
        "copy_nearest_slot": False,
        "damping": False,
        "drift_compensation": False,
        "protect_shared_core": False,
        "prefix_features": False,
        "merge_same_domain": False,
        "reuse_trains_slot": False,
        "router_temperature": 0.1,
        "margin": 0.0,
        "kd_weight": 1.0,
        "feature_weight": 1.0,
        "orthogonality_weight": 0.1,
    },
}
# Written by learning, never by the user.
RECORDED = (
    "format_version",
    "slot_ranks",
    "classes",
    "class_ids",
    "row_classes",
    "next_class_id",
    "task_index",
    "base_fingerprint",
    "parent_fingerprint",
    "fingerprint",
)


class NHLoraPeftType(enum.StrEnum):
    """PEFT's own enum is closed, and transformers needs a member with a `.value`."""

    NHLORA = "NHLORA"


@dataclass
class NHLoraConfig(PeftConfig):
    """The defaults are the `nhlora` preset. docs/configuration.md explains every option."""

    r: int = 8
    r_min: int = 4
    r_max: int = 16
    shared_rank: int = 4
    max_slots: int = 8
    top_k: int = 2
    router_temperature: float = 0.03
    target_modules: list[str] = field(default_factory=lambda: list(ROLES))
    layers_to_transform: list[int] | None = None

    train_tasks: Literal["none", "first", "all"] = "all"
    policy: Literal["plan", "always_open", "never_open", "novelty_only", "conflict_only"] = "plan"
    dynamic_rank: bool = True
    consolidation: bool = True

    # Departures 1 to 9 from the paper, then the one change to its actions.
    task_local_loss: bool = True
    head: Literal["calibrated", "learnt"] = "calibrated"
    router: Literal["centroid", "learnt", "none"] = "centroid"
    copy_nearest_slot: bool = True
    damping: bool = True
    drift_compensation: bool = True
    protect_shared_core: bool = True
    prefix_features: bool = True
    merge_same_domain: bool = True
    reuse_trains_slot: bool = True

    margin: float = 0.2
    retention: Literal["features", "relations", "predictor"] = "features"
    kd_weight: float = 0.3
    feature_weight: float = 0.3
    orthogonality_weight: float = 0.01
    rank_weight: float = 1e-4
    growth_weight: float = 0.01
    balance_weight: float = 0.01
    kd_temperature: float = 2.0
    strong_retention: float = 4.0
    retention_layers: list[int] | None = None

    warmup_images: int = 96
    min_train_images: int = 16
    damping_images: int = 300
    novelty_threshold: float = 0.15
    conflict_threshold: float = 0.25

    merge_usage: float = 0.9
    merge_stability: float = 0.8
    prune_usage: float = 0.05
    redundancy_threshold: float = 0.8
    consolidation_tolerance: float = 0.01

    prefix_grid: int = 2
    prefix_gain: float | None = None
    shrinkage: float = 1.2
    reject_rate: float = 0.06

    format_version: int = FORMAT_VERSION
    slot_ranks: dict[str, list[int]] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)
    row_classes: list[int] = field(default_factory=list)
    next_class_id: int = 0
    task_index: int = 0
    base_fingerprint: str | None = None
    parent_fingerprint: str | None = None
    fingerprint: str | None = None

    def __post_init__(self) -> None:
        check_types(self, ["format_version"])
        require(
            self.format_version <= FORMAT_VERSION,
            f"this adapter has format {self.format_version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade nhlora-hf",
        )
        check_types(self, [*option_types(), *RECORDED])
        require(self.task_type is None, "leave task_type unset: NH-LoRA brings its own head")
        super().__post_init__()
        self.peft_type = NHLoraPeftType.NHLORA
        self._check_options()
        self._check_structure()
        self.state_source = StateSource(ContinualState())
        if isinstance(base := self.base_model_name_or_path, str):  # here, as `AutoPeftModel` calls nothing else of ours
            self.base_model_name_or_path: str | None = locate_base(base, self.base_fingerprint)

    def _check_options(self) -> None:
        check_range(self, "r_max", 1, 256)
        check_range(self, "shared_rank", 0, 256)
        check_range(self, "r", 1, self.r_max)
        check_range(self, "r_min", 1, self.r_max)
        check_range(self, "max_slots top_k", 1, 128)
        check_range(self, "prefix_grid", 1, 4)
        check_range(self, "warmup_images min_train_images damping_images strong_retention", 1)
        check_range(self, "router_temperature kd_temperature novelty_threshold conflict_threshold shrinkage", 1e-6)
        check_range(self, " ".join(name for name in option_types() if name.endswith("_weight")), 0)
        check_range(self, "merge_usage merge_stability prune_usage redundancy_threshold reject_rate margin", 0, 1)
        check_range(self, "prefix_gain", 0.01, 10)
        check_range(self, "consolidation_tolerance task_index", 0)
        require(self.target_modules, f"target_modules is empty; choose from {', '.join(ROLES)}")
        require_known(self.target_modules, ROLES, "target module")
        require(self.layers_to_transform != [], "layers_to_transform is empty; leave it out for the last six blocks")

    def _check_structure(self) -> None:
        self.check_size(width=0)
        require(
            not self.row_classes or set(self.row_classes) == set(range(len(self.classes))),
            "row_classes must give each class at least one row of the head",
        )
        require(
            len(self.classes) == len(set(self.classes)) == len(set(self.class_ids)) == len(self.class_ids),
            "the adapter's classes must be distinct, with one id each",
        )
        for block, ranks in self.slot_ranks.items():
            require(
                len(ranks) <= self.max_slots and all(0 <= rank <= self.r_max for rank in ranks),
                f"block {block!r:.20} declares slots beyond max_slots={self.max_slots} or r_max={self.r_max}",
            )

    def check_size(self, width: int) -> None:
        """On loading and on growing alike, so that whatever saves will load. `width` is the backbone's."""
        rows = len(self.row_classes or self.classes)
        require(rows <= MAX_CLASSES, f"an adapter holds at most {MAX_CLASSES} classes, and this one needs {rows}")
        ranks = sum(self.shared_rank + sum(ranks) for ranks in self.slot_ranks.values())
        size = width * (14 * ranks + rows * (1 + self.head_grid**2))
        require(size <= MAX_PARAMETERS, f"the config declares about {size} parameters; the limit is {MAX_PARAMETERS}")

    @property
    def row_names(self) -> list[str]:
        """The class of each row of the head. A merged class has several."""
        return [self.classes[index] for index in self.row_classes] or list(self.classes)

    def name_rows(self, names: list[str]) -> None:
        position = {name: index for index, name in enumerate(self.classes)}
        self.row_classes = [] if names == self.classes else [position[name] for name in names]

    @classmethod
    def preset(cls, name: str, **options: Any) -> Self:
        require_known([name], PRESETS, "method")
        require_known(options, option_types(), "method_args key")
        return cls(**PRESETS[name] | options)

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in option_types()}

    @property
    def head_grid(self) -> int:
        """Side of the grid of prefix tokens that the head reads; 0 when it reads the class token alone."""
        return self.prefix_grid if self.prefix_features and self.head == "calibrated" else 0

    # PEFT hands the folder only to the config, so the continual state travels with it.
    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        path = Path(save_directory, CONFIG_NAME)
        stored = json.loads(path.read_bytes())
        del stored["task_type"]  # the Hub warns of a null one
        path.write_bytes(json.dumps(stored, indent=2).encode())
        if self.task_index and (state := self.state_source.get()) is not None:
            state.save(Path(save_directory))

    @classmethod
    def from_fields(cls, stored: dict[str, Any], folder: Path) -> Self:
        """From the contents of `folder`'s adapter_config.json."""
        known = {item.name for item in fields(cls)}
        config = cls(**{key: value for key, value in stored.items() if key in known})
        for name in ("base_model_name_or_path", "revision"):
            check_type(name, getattr(config, name), str | None)
        config.state_source = StateSource.stored(str(folder), None, {})
        return config

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str, subfolder: str | None = None, **kwargs: Any) -> Self:
        config = super().from_pretrained(pretrained_model_name_or_path, subfolder, **kwargs)
        if config.task_index:
            hub_options = {key: kwargs.get(key) for key in ("revision", "cache_dir", "token")}
            config.state_source = StateSource.stored(str(pretrained_model_name_or_path), subfolder, hub_options)
        return config


def option_types() -> dict[str, Any]:
    inherited = {item.name for item in fields(PeftConfig)}
    return {item.name: item.type for item in fields(NHLoraConfig) if item.name not in {*inherited, *RECORDED}}
