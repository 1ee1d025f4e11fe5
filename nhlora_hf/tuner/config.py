"""`NHLoraConfig`: the method's settings. What learning writes beside them is in `record.py`."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from nhlora_hf.errors import NHLoraError, check_range, require, require_known, shortlist
from nhlora_hf.heads.base import HeadSettings
from nhlora_hf.heads.features import pooled_groups
from nhlora_hf.heads.lda import HEADS
from nhlora_hf.tuner.migrate import migrate_config
from nhlora_hf.tuner.record import MAX_QUERY_SLOTS, AdapterRecord

ROLES = ("q", "v", "mlp")
LAST_BLOCKS = 6  # how many blocks the paper adapts, and a light task trains
PAPER_SHARED_RANK = 4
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
        "max_parts": 1,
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


def option(default: Any, low: float | None = None, high: float = math.inf, *, planner: str | None = None) -> Any:
    """Declare an option: its default, its range, and the one planner that uses it, if only one does."""
    return field(default=default, metadata={"range": (low, high), "planner": planner})


@dataclass(kw_only=True)
class NHLoraConfig(AdapterRecord):
    """NH-LoRA's options. On the command line they go under `method_args`, as in `--method_args.r 4`.

    Each adapted layer has a bank of low-rank updates, the slots, among which a router chooses for each image. It may
    also have one update that all images share, the core. A planner decides before each task what grows and what trains.
    An option that names a planner is refused under the other one. docs/method.md has the formulas and the reasons for
    the departures from the paper. Learning writes further fields, which docs/file-format.md explains.
    """

    # The layers.
    r: int = option(8, 1, 256)
    """The rank of a slot. Under the paper's planner, the rank of the first slot."""
    r_max: int = option(16, 1, 256)
    """The highest rank that a slot may reach, by growing or by combining adapters."""
    shared_rank: int | None = option(None, 0, 256)
    """The rank of the core. By default 0, and 4 under the paper's planner. The default planner trains it only in the
    first task."""
    max_slots: int = option(8, 1, 128)
    """The most slots in a block."""
    max_query_slots: int = option(8, 0, MAX_QUERY_SLOTS, planner="default")
    """The most query slots. A task that needs one more replaces the weakest."""
    top_k: int = option(2, 1, 128)
    """How many of a block's slots one image uses."""
    router_temperature: float = option(0.03, 1e-6)
    """The temperature of the softmax over those slots."""
    router: Literal["centroid", "learnt", "none"] = option("centroid", planner="paper")
    """`centroid` keys a slot by the mean of its inputs (departure 3), and `learnt` trains the keys. Under `none`, every
    image uses all slots in equal shares."""
    target_modules: list[str] = field(default_factory=lambda: list(ROLES))
    """The adapted layers of a block, out of `q`, `v` and `mlp`."""
    layers_to_transform: list[int] | None = None
    """The adapted blocks, counted from 0. By default the last three quarters, and at least six. Under the paper's
    planner, the last six."""

    # Planning.
    train_tasks: Literal["auto", "none", "first", "all"] = option("auto")
    """`auto` selects the default planner, which decides from each task's images whether the adapters train. The other
    values select the paper's planner, and say on which tasks it may train them. The head learns on every task."""
    min_train_images: int = option(16, 1)
    """A smaller task updates only the head."""
    warmup_images: int = option(96, 1)
    """The size of the samples on which slot usage is measured, and on which the paper's planner takes gradients."""
    novelty_threshold: float = option(0.15, 1e-6)
    """Inputs closer than this are of one domain, so their slots merge. Beyond it, images without labels get a new slot,
    and the paper's planner calls a task novel."""
    conflict_threshold: float = option(0.25, 1e-6)
    """Beyond this distance from the nearest slot, a task of `broad_classes` or more gets a new slot, and the paper's
    planner calls a task conflicting."""
    new_domain_distance: float = option(0.7, 1e-6, planner="default")
    """Beyond this distance from the nearest slot, a task of fewer classes gets a new slot."""
    easy_novelty: float = option(0.03, 0, 1, planner="default")
    """If the features confuse a smaller share of a task's images, only the head is fitted."""
    hard_novelty: float = option(0.10, 0, 1, planner="default")
    """If they confuse a smaller share than this, only the last six blocks train, for half the epochs."""
    max_conflict: float = option(0.2, 0, 1, planner="default")
    """The share of old classes that training may move while too few of their images are at hand."""
    rehearsal_images: int = option(20, 1, planner="default")
    """How many images of an old class are enough to follow it through training."""
    min_new_share: float = option(0.1, 0, planner="default")
    """Rehearsal trains the adapters only if the task has this many new images for each old one."""
    outgrown_ratio: float = option(2.0, 0, planner="default")
    """A task with more than this many times its domain's old images trains despite a conflict."""
    broad_classes: int = option(8, 1, planner="default")
    """A task with this many classes, and `broad_images`, trains gently despite a conflict."""
    broad_images: int = option(256, 1, planner="default")
    """See `broad_classes`."""
    training_views: int = option(1200, 1, planner="default")
    """A task trains for as many epochs as show about this many images, and for eight at most."""
    covariance_views: int = option(256, 0, planner="default")
    """How many augmented views of a task's images join the head's covariance, at two for each image at most. A task
    that rehearses all old images gets three times as many, and one with your own augmentation gets none."""
    min_epochs: int = option(3, 1, planner="default")
    """It trains for this many epochs at least."""
    policy: Literal["plan", "always_open", "never_open", "novelty_only", "conflict_only"] = option(
        "plan", planner="paper"
    )
    """`always_open` and `never_open` overrule the planner. Under `novelty_only` and `conflict_only`, that one signal
    decides whether a slot is opened or reused."""
    r_min: int = option(4, 1, 256, planner="paper")
    """The lowest rank that the planner may budget."""
    dynamic_rank: bool = option(True, planner="paper")
    """If false, every slot has rank `r`."""
    protect_shared_core: bool = option(True, planner="paper")
    """After the first task, the core seldom trains (departure 7)."""
    reuse_trains_slot: bool = option(True, planner="paper")
    """The action `reuse_shared` trains the nearest slot as well as the core."""
    copy_nearest_slot: bool = option(True)
    """A new slot starts as a copy of the nearest (departure 4)."""

    # Training.
    augment: bool = option(True)
    """If false, no image is cropped or rotated, and training can read the frozen blocks' output from a cache."""
    task_local_loss: bool = option(True)
    """The cross-entropy covers only the task's own classes (departure 1)."""
    margin: float = option(0.2, 0, 1)
    """In training, an image's cosine to its own class is lowered by this."""
    patch_weight: float = option(1.0, 0, planner="default")
    """The weight of a second cross-entropy, on the pooled patches. It applies in hard training on augmented images of
    fewer than `broad_classes` classes."""
    instance_weight: float = option(1.0, 0, planner="default")
    """The weight of the loss that matches each augmented view to its own image. It applies there too."""
    retention: Literal["features", "relations", "predictor"] = option("features")
    """How CLS tokens are held near those of the adapter as it was before the task: by their distance (`features`), by
    their `relations` as in Co2L, or through a `predictor` as in CaSSLe."""
    retention_layers: list[int] | None = None
    """The blocks whose CLS tokens are held. By default the last."""
    feature_weight: float = option(0.3, 0)
    """The weight of the `retention` loss."""
    kd_weight: float = option(0.3, 0)
    """The weight of the loss that distils the old classes' logits."""
    kd_temperature: float = option(2.0, 1e-6)
    """The temperature of that distillation."""
    strong_retention: float = option(4.0, 1, planner="paper")
    """Multiplies `kd_weight` and `feature_weight`, in proportion to the blocks whose slots are frozen."""
    orthogonality_weight: float = option(0.01, 0, planner="paper")
    """The weight of the loss that keeps a block's slots apart."""
    rank_weight: float = option(1e-4, 0, planner="paper")
    """The weight of the penalty on active ranks."""
    growth_weight: float = option(0.01, 0, planner="paper")
    """The weight of the penalty on opening slots."""
    balance_weight: float = option(0.01, 0, planner="paper")
    """The weight of the loss that evens out a learnt router."""

    # Consolidation.
    damping: bool = option(True)
    """A slot keeps only a share of each task's change (departure 5)."""
    damping_images: int = option(300, 1)
    """Damping counts a smaller task as this many images."""
    consolidation: bool = option(True)
    """If false, no slot is merged or pruned."""
    merge_same_domain: bool = option(True)
    """Slots whose inputs are of one domain merge (departure 9)."""
    prune_usage: float = option(0.05, 0, 1)
    """A slot that is used less than this is pruned, if it is also redundant."""
    redundancy_threshold: float = option(0.8, 0, 1)
    """The cosine to another slot at which a slot is redundant. Such slots merge if their keys are close."""
    consolidation_tolerance: float = option(0.01, 0)
    """The squared shift of the CLS token beyond which a merge or a prune is undone."""
    merge_usage: float = option(0.9, 0, 1, planner="paper")
    """The share of the routing that a slot needs to merge into the core."""
    merge_stability: float = option(0.8, 0, 1, planner="paper")
    """The stability (equation 41) that it needs too."""

    # The head.
    head: str = option("calibrated")
    """`calibrated` is LDA on the class statistics (departure 2). `learnt` is trained by gradient descent, and needs the
    paper's planner. A name given to `register_head` works too."""
    drift_compensation: bool = option(True)
    """The statistics of old classes move as the features do (departure 6)."""
    prefix_features: bool = option(True)
    """The head reads pooled patch tokens beside the CLS token (departure 8)."""
    pooling: Literal["salient", "centre"] = option("salient")
    """How the patch tokens are pooled after each of the first three quarters of the blocks. Both read the whole image
    and its centre, and `salient` also the patches that stand out."""
    prefix_grid: int | None = option(None, 1, 4)
    """In place of `pooling`, average the patch tokens that leave the frozen blocks in a grid of this side."""
    prefix_gain: float | None = option(None, 0.01, 10)
    """A factor on the weight of the pooled patches against the CLS token. By default the images decide."""
    max_parts: int = option(8, 1, 64)
    """The most means that a class may get, if its images have several looks."""
    shrinkage: float = option(1.2, 1e-6)
    """The ridge on the head's covariance, as a multiple of the mean variance."""
    reject_rate: float = option(0.06, 0, 1)
    """The share of known images that the rejection thresholds are set to reject."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = NHLoraPeftType.NHLORA
        require(
            self.head in HEADS, f"head must be one of {shortlist(HEADS)}, or registered first; not {self.head!r:.60}"
        )
        stored_keys = self.__dict__.pop("_stored_keys", None)
        if stored_keys:
            migrate_config(self, stored_keys)
        if self.shared_rank is None:
            self.shared_rank = PAPER_SHARED_RANK if self.planner == "paper" else 0
        self._check_options()
        self.check_size(width=0)
        for block, ranks in self.slot_ranks.items():
            require(
                len(ranks) <= self.max_slots and all(0 <= rank <= self.r_max for rank in ranks),
                f"block {block!r:.20} declares slots beyond max_slots={self.max_slots} or r_max={self.r_max}",
            )

    def _check_options(self) -> None:
        for item in fields(self):
            low, high = item.metadata.get("range", (None, None))
            if low is not None:
                check_range(self, item.name, low, high)
        check_range(self, "r r_min" if self.planner == "paper" else "r", 1, self.r_max)
        if unused := list(unused_options(self.options())):
            if self.planner == "paper":
                problem = (
                    f'only the default planner uses {shortlist(unused)}; leave that out, or set train_tasks="auto"'
                )
            else:
                problem = (
                    f'only the paper\'s planner uses {shortlist(unused)}; leave that out, or set train_tasks="all"'
                )
            raise NHLoraError(problem)
        require(
            self.planner == "paper" or not HEADS[self.head].trains_rows,
            f'the head {self.head!r} learns by gradient descent, so it needs train_tasks="all" or "first"',
        )
        require(self.target_modules, f"target_modules is empty; choose from {', '.join(ROLES)}")
        require_known(self.target_modules, ROLES, "target module")
        require(self.layers_to_transform != [], "layers_to_transform is empty; leave it out for the default blocks")

    @property
    def core_rank(self) -> int:
        """`shared_rank`, which is never None once the config is made."""
        return self.shared_rank or 0

    def check_size(self, width: int) -> None:
        """On loading and on growing alike, so that whatever saves will load. `width` is the backbone's."""
        rows = len(self.row_classes or self.classes)
        require(rows <= MAX_CLASSES, f"an adapter holds at most {MAX_CLASSES} classes, and this one needs {rows}")
        ranks = sum(self.core_rank + sum(ranks) for ranks in self.slot_ranks.values())
        size = width * (14 * ranks + rows * (1 + len(pooled_groups(self.head_pooling)) + self.query_slots))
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
    def planner(self) -> str:
        """`default` or `paper`."""
        return _planner(self.train_tasks)

    def default_blocks(self, depth: int) -> list[int]:
        """The adapted blocks, where `layers_to_transform` names none.

        Args:
            depth: How many blocks the backbone has.
        """
        count = LAST_BLOCKS if self.planner == "paper" else max(LAST_BLOCKS, depth - depth // 4)
        return list(range(depth)[-count:])

    @property
    def head_pooling(self) -> str | int:
        """The `kind` of `Pooling`: `prefix_grid` or `pooling`, or 0 when the head reads the final token alone."""
        return (self.prefix_grid or self.pooling) if self.prefix_features and HEADS[self.head].reads_patches else 0

    def head_settings(self, width: int) -> HeadSettings:
        groups = pooled_groups(self.head_pooling)
        weighted = groups if self.head_pooling == "salient" else ()
        return HeadSettings(width, len(groups), self.shrinkage, self.prefix_gain, self.reject_rate, groups=weighted)


def option_types() -> dict[str, Any]:
    inherited = {item.name for item in fields(AdapterRecord)}
    return {item.name: item.type for item in fields(NHLoraConfig) if item.name not in inherited}


def _planner(train_tasks: str) -> str:
    return "default" if train_tasks == "auto" else "paper"


def unused_options(options: Mapping[str, Any]) -> Iterator[str]:
    """The options that differ from their defaults, although their planner is not the one that runs."""
    running = _planner(options["train_tasks"])
    for item in fields(NHLoraConfig):
        if item.metadata.get("planner") not in (None, running) and options.get(item.name, item.default) != item.default:
            yield item.name
