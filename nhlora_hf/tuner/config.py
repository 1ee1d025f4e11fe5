"""`NHLoraConfig`: the method's settings. What learning writes beside them is in `record.py`."""

import enum
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from nhlora_hf.errors import require, require_known, shortlist
from nhlora_hf.fields import check_range
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.features import pooled_count
from nhlora_hf.heads.registry import HEADS
from nhlora_hf.tuner.record import AdapterRecord

ROLES = ("q", "v", "mlp")
PLANNED_BLOCKS = 6
MAX_CLASSES = 100_000
MAX_PARAMETERS = 2**30

PRESETS: dict[str, dict[str, Any]] = {
    "nhlora": {},
    "nhlora_paper": {
        "train_tasks": "all",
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


class NHLoraPeftType(enum.StrEnum):
    """PEFT's own enum is closed, and transformers needs a member with a `.value`."""

    NHLORA = "NHLORA"


@dataclass
class NHLoraConfig(AdapterRecord):
    """NH-LoRA's options. The defaults are the `nhlora` preset. On the command line, they go under `method_args`.

    Each adapted layer has a low-rank update that all images share, the core, and a bank of further ones, the slots,
    among which a router chooses for each image. docs/method.md gives the reason for each numbered departure from the
    paper. The remaining fields are written by learning, and docs/file-format.md explains them.

    Args:
        r: The rank of the first slot.
        r_min: The least rank that the planner may budget.
        r_max: The most rank that it may budget. No slot exceeds it.
        shared_rank: The rank of the core, which may be 0.
        max_slots: The most slots in a block.
        top_k: How many of a block's slots one image uses.
        router_temperature: Of the softmax over those slots.
        target_modules: The adapted layers of a block, out of `q`, `v` and `mlp`. By default all three.
        layers_to_transform: The adapted blocks, counted from 0. By default the last three quarters, and at least six;
            where the paper's planner decides, the last six.
        train_tasks: On which tasks the adapters train; the head learns on all. Under `auto`, each task's images decide
            that, and how hard. Under `all` and `first`, the paper's planner decides what trains. So it does with
            another `policy` or `router`, or the `learnt` head.
        augment: If false, hard training never crops or turns the images, and can read the frozen blocks from a cache.
        policy: `always_open` and `never_open` overrule the planner. Under `novelty_only` and `conflict_only`, that one
            signal decides whether a slot is opened or reused.
        dynamic_rank: If false, every slot has rank `r`.
        consolidation: If false, no slot is merged or pruned.
        task_local_loss: Cross-entropy covers only the task's own classes (departure 1).
        head: `calibrated` is fitted from class statistics (departure 2), and `learnt` by gradient descent. A name
            given to `register_head` works too.
        router: `centroid` keys a slot by the mean of its inputs (departure 3), and `learnt` trains the keys. Under
            `none`, every image uses all slots in equal shares.
        copy_nearest_slot: A new slot starts as a copy of the nearest (departure 4).
        damping: A slot keeps only a share of each task's change (departure 5).
        drift_compensation: Old classes' statistics move as the features do (departure 6).
        protect_shared_core: After the first task, the core seldom trains (departure 7).
        prefix_features: The head also reads patch tokens (departure 8).
        merge_same_domain: Slots whose inputs are of one domain merge (departure 9).
        reuse_trains_slot: The action `reuse_shared` trains the nearest slot as well as the core.
        margin: In training, an image's cosine to its own class is lowered by this.
        retention: How class tokens are held near those of the teacher, the adapter as it was before the task: by their
            distance (`features`), by their `relations` as in Co2L, or through a `predictor` as in CaSSLe.
        kd_weight: Of the loss that distils the teacher's logits for the old classes.
        feature_weight: Of the `retention` loss.
        orthogonality_weight: Of the loss that keeps a block's slots apart.
        rank_weight: Of the penalty on active ranks.
        growth_weight: Of the penalty on opening slots.
        balance_weight: Of the loss that evens out a learnt router.
        kd_temperature: Of the distillation.
        strong_retention: Multiplies `kd_weight` and `feature_weight`, in proportion to the blocks whose slots froze.
        retention_layers: The blocks whose class tokens are held. By default the last.
        warmup_images: How many images sensing takes gradients on.
        min_train_images: A smaller task updates only the head.
        damping_images: Damping counts a smaller task as this many images.
        novelty_threshold: The distance from the nearest slot above which a task counts as novel.
        conflict_threshold: The distance from the nearest slot above which it counts as conflicting.
        merge_usage: The share of the routing that a slot needs to merge into the core.
        merge_stability: How stable it must be, too.
        prune_usage: A slot that is used less than this is pruned, if it is also redundant.
        redundancy_threshold: The similarity to another slot at which a slot is redundant. Such slots merge if their
            keys are close.
        consolidation_tolerance: The squared shift of the class token past which a merge or a prune is undone.
        prefix_grid: How the head pools patch tokens. By default it averages them over the whole image and over its
            middle, after each of the first three quarters of the blocks. A number pools those that leave the frozen
            blocks to a grid of that side instead.
        prefix_gain: The pooled patches' weight against the class token. By default, held-out images decide.
        shrinkage: The ridge on the head's covariance, as a multiple of the mean variance.
        reject_rate: The share of known images that the rejection thresholds are set to reject.
    """

    r: int = 8
    r_min: int = 4
    r_max: int = 16
    shared_rank: int = 4
    max_slots: int = 8
    top_k: int = 2
    router_temperature: float = 0.03
    target_modules: list[str] = field(default_factory=lambda: list(ROLES))
    layers_to_transform: list[int] | None = None

    train_tasks: Literal["auto", "none", "first", "all"] = "auto"
    augment: bool = field(default=True, kw_only=True)
    policy: Literal["plan", "always_open", "never_open", "novelty_only", "conflict_only"] = "plan"
    dynamic_rank: bool = True
    consolidation: bool = True

    # Departures 1 to 9 from the paper, then the one change to its actions.
    task_local_loss: bool = True
    head: str = "calibrated"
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

    prefix_grid: int | None = None
    prefix_gain: float | None = None
    shrinkage: float = 1.2
    reject_rate: float = 0.06

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = NHLoraPeftType.NHLORA
        self._check_options()
        self.check_size(width=0)
        for block, ranks in self.slot_ranks.items():
            require(
                len(ranks) <= self.max_slots and all(0 <= rank <= self.r_max for rank in ranks),
                f"block {block!r:.20} declares slots beyond max_slots={self.max_slots} or r_max={self.r_max}",
            )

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
        check_range(self, "consolidation_tolerance", 0)
        require(
            self.head in HEADS, f"head must be one of {shortlist(HEADS)}, or registered first; not {self.head!r:.60}"
        )
        require(self.target_modules, f"target_modules is empty; choose from {', '.join(ROLES)}")
        require_known(self.target_modules, ROLES, "target module")
        require(self.layers_to_transform != [], "layers_to_transform is empty; leave it out for the default blocks")

    def check_size(self, width: int) -> None:
        """On loading and on growing alike, so that whatever saves will load. `width` is the backbone's."""
        rows = len(self.row_classes or self.classes)
        require(rows <= MAX_CLASSES, f"an adapter holds at most {MAX_CLASSES} classes, and this one needs {rows}")
        ranks = sum(self.shared_rank + sum(ranks) for ranks in self.slot_ranks.values())
        size = width * (14 * ranks + rows * (1 + pooled_count(self.head_grid)))
        require(size <= MAX_PARAMETERS, f"the config declares about {size} parameters; the limit is {MAX_PARAMETERS}")

    @classmethod
    def preset(cls, name: str, **options: Any) -> Self:
        """A named set of options.

        Args:
            name: `nhlora`, or `nhlora_paper`, which follows the paper wherever it speaks.
            **options: Changes to it.
        """
        require_known([name], PRESETS, "method")
        require_known(options, option_types(), "method_args key")
        return cls(**PRESETS[name] | options)

    def options(self) -> dict[str, Any]:
        """The options by name, without what learning has written."""
        return {name: getattr(self, name) for name in option_types()}

    @property
    def trains_by_need(self) -> bool:
        """Whether `methods/nhlora/need.py` decides what trains, and not the paper's planner."""
        is_default = (self.train_tasks, self.policy, self.router) == ("auto", "plan", "centroid")
        return is_default and not HEADS[self.head].trains_rows

    def default_blocks(self, depth: int) -> list[int]:
        """The adapted blocks, where `layers_to_transform` names none.

        Args:
            depth: How many blocks the backbone has.
        """
        return list(range(depth)[-max(PLANNED_BLOCKS, (depth - depth // 4) * self.trains_by_need) :])

    @property
    def head_grid(self) -> int | None:
        """The `grid` of `Pooling`: `prefix_grid`, or 0 when the head reads the final token alone."""
        return self.prefix_grid if self.prefix_features and HEADS[self.head].reads_patches else 0

    def head_settings(self, width: int) -> HeadSettings:
        return HeadSettings(width, pooled_count(self.head_grid), self.shrinkage, self.prefix_gain, self.reject_rate)


def option_types() -> dict[str, Any]:
    inherited = {item.name for item in fields(AdapterRecord)}
    return {item.name: item.type for item in fields(NHLoraConfig) if item.name not in inherited}
