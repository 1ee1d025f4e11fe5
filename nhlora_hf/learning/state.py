"""Everything that further learning needs: objects during a task, and tensors under fixed keys in between."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import require, shortlist
from nhlora_hf.heads.anomaly import NormalStatistics
from nhlora_hf.heads.calibration import Confidence
from nhlora_hf.heads.multi_label import LabelStatistics
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.index import PREFIX, ImageIndex
from nhlora_hf.learning.input_statistics import InputStatistics, input_distance
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import ContinualState

# The keys of continual_state.safetensors, and the field that each fills. Files depend on the left side alone.
SCATTER_KEY = "moments.scatter"  # its upper triangle, row by row
STATISTICS_KEYS = {
    "moments.counts": "counts",
    "moments.means": "means",
    SCATTER_KEY: "scatter",
    "moments.freedom": "freedom",
    "moments.discounted": "discounted",
}
CONFIDENCE_KEYS = {
    "confidence.images": "images",
    "confidence.quantiles": "quantiles",
    "confidence.log_scale": "log_scale",
    "confidence.units": "expected",
    "confidence.gain_losses": "gain_losses",
    "confidence.distances": "distances",
}
BLOCK_KEYS = ("block.{}.sizes", "block.{}.spreads", "block.{}.routing", "block.{}.core_images")
QUERY_PREFIX = "query.{}."  # before the fields of a query slot's statistics
PLANNER_PREFIXES = ("history.", "planner.")
STRIP = 64


@dataclass
class BlockState:
    slots: list[InputStatistics]  # of the images that each slot was trained on
    routing: Tensor  # [classes, slots]: each class's mean routing
    core_images: float = 0.0

    def nearest_slot(self, inputs: InputStatistics) -> tuple[int | None, float]:
        """The slot whose inputs are most like these, if there is a slot, and the distance between the two."""
        distances = [input_distance(inputs, slot) for slot in self.slots]
        return min(range(len(distances)), key=distances.__getitem__, default=None), min(distances, default=0.0)

    def tensors(self, width: int) -> tuple[Tensor, ...]:
        """In the order of `BLOCK_KEYS`."""
        sizes = torch.tensor([[slot.images, slot.classes] for slot in self.slots]).reshape(-1, 2)
        inputs = [torch.stack([slot.mean, slot.variance, slot.class_variance]) for slot in self.slots]
        stacked = torch.stack(inputs) if inputs else torch.zeros(0, 3, width)
        return sizes, stacked, self.routing, torch.tensor(self.core_images)

    @classmethod
    def read(cls, sizes: Tensor, inputs: Tensor, routing: Tensor, core_images: Tensor) -> Self:
        slots = [InputStatistics(*size, *own.unbind()) for size, own in zip(sizes.tolist(), inputs, strict=True)]
        return cls(slots, routing, float(core_images))


@dataclass
class LearningState:
    statistics: ClassStatistics
    confidence: Confidence
    blocks: list[BlockState]
    planner: dict[str, Tensor]  # whatever the planner keeps, under `PLANNER_PREFIXES`
    log: list[dict[str, Any]]
    queries: list[ClassStatistics]  # for each query slot
    index: ImageIndex
    labels: LabelStatistics | None = None  # of a multi-label adapter, whose `statistics` have counts and no feature
    normal: NormalStatistics | None = None

    @property
    def served_unlabeled(self) -> bool:
        """Then a slot may have images that no stored routing speaks for."""
        return any(entry.get("unlabeled") for entry in self.log)

    def change_classes(self, change: Callable[[Tensor], Tensor]) -> None:
        """Put every tensor that has a row for each class through `change`."""
        owned: list[tuple[object, str]] = [
            (statistics, name) for statistics in (self.statistics, *self.queries) for name in ("counts", "means")
        ]
        owned += [(self.confidence, name) for name in CONFIDENCE_KEYS.values()]
        for owner, name in [*owned, *((block, "routing") for block in self.blocks)]:
            setattr(owner, name, change(getattr(owner, name)))
        for name in ("groups", "present", "scores") if self.labels else ():
            setattr(self.labels, name, change(getattr(self.labels, name).to(self.statistics.counts.device)).cpu())


def read_state(adapter: Adapter) -> LearningState:
    """A working copy: the adapter's own changes only on `commit_state`."""
    state, saved = _blank(adapter), adapter.state
    if not saved.log:
        return state
    if state.labels:  # the number of its groups varies
        groups = len(saved.tensors.get("labels.moments", torch.zeros(0)).reshape(-1)) // _packed_size(
            state.labels.moments
        )
        state.labels.moments = torch.zeros(groups, *state.labels.moments.shape[1:])
    blank = _tensors(adapter, state)
    sides = {key: len(blank[key]) for key in _scatter_keys(state)}
    stored = dict(saved.tensors)
    planner = {
        key: stored.pop(key).to(adapter.device, copy=True) for key in list(stored) if key.startswith(PLANNER_PREFIXES)
    }
    stored = {key: tensor for key, tensor in stored.items() if not key.startswith(PREFIX)}
    triangles = {key: torch.Size([side * (side + 1) // 2]) for key, side in sides.items()}
    require_shapes(stored, {key: tensor.shape for key, tensor in blank.items()} | triangles)
    scatters = {key: _symmetric(stored.pop(key), side).to(adapter.device) for key, side in sides.items()}
    for prefix, sums in _sums(state).items():
        for name, blank_sum in vars(sums).items():
            own = stored.pop(f"{prefix}.{name}")
            setattr(sums, name, _unpacked(own, blank_sum.shape[1]) if name == "moments" else own.clone())
    if state.labels:
        is_sound = ((state.labels.groups >= 0) & (state.labels.groups <= len(state.labels.moments))).all()
        require(is_sound, f"{STATE_NAME} is damaged at labels.groups; copy or download the adapter again")
    stored = {key: tensor.to(adapter.device, copy=True) for key, tensor in stored.items()} | scatters
    return LearningState(
        ClassStatistics(**{name: stored[key] for key, name in STATISTICS_KEYS.items()}),
        Confidence(**{name: stored[key] for key, name in CONFIDENCE_KEYS.items()}),
        [BlockState.read(*(stored[key.format(bank.index)] for key in BLOCK_KEYS)) for bank in adapter.banks],
        planner,
        list(saved.log),
        [
            ClassStatistics(**{name: stored[QUERY_PREFIX.format(slot) + name] for name in STATISTICS_KEYS.values()})
            for slot in range(len(state.queries))
        ],
        read_index(adapter),
        state.labels,
        state.normal,
    )


def read_scatter(saved: ContinualState, side: int) -> Tensor:
    """The scatter alone, of a state that `read_state` has accepted."""
    return _symmetric(saved.tensors[SCATTER_KEY], side)


def read_index(adapter: Adapter) -> ImageIndex:
    """The index alone, which is empty before the first task."""
    saved = adapter.state
    index = ImageIndex.read(saved.tensors)
    require(
        index.is_sound(len(adapter.head.weight), len(saved.log)),
        f"{STATE_NAME} is damaged at its index of images; copy or download the adapter again",
    )
    return index


def class_counts(adapter: Adapter) -> dict[str, int]:
    """How many images each class has learnt."""
    counts: Counter[str] = Counter()
    if adapter.config.classes:
        for name, count in zip(adapter.config.row_names, read_state(adapter).statistics.counts.tolist(), strict=True):
            counts[name] += round(count)
    return dict(counts)


def commit_state(adapter: Adapter, state: LearningState) -> None:
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in _tensors(adapter, state).items()}
    triangles = {key: _triangle(tensors[key]) for key in _scatter_keys(state)}
    adapter.commit(tensors | triangles | state.index.tensors(), state.log)


def _scatter_keys(state: LearningState) -> list[str]:
    return [SCATTER_KEY, *(f"{QUERY_PREFIX.format(slot)}scatter" for slot in range(len(state.queries)))]


def _blank(adapter: Adapter) -> LearningState:
    (classes, features), banks, device = adapter.head.weight.shape, adapter.banks, adapter.device
    with torch.device(device):
        nowhere = InputStatistics(0.0, 0.0, *torch.zeros(3, adapter.backbone.width))
        blocks = [BlockState([nowhere] * len(bank.ranks), torch.zeros(classes, len(bank.ranks))) for bank in banks]
    labels = LabelStatistics.empty(classes, features) if adapter.config.multi_label else None
    normal = None if adapter.config.normal_class is None else NormalStatistics.empty(adapter.backbone.width)
    statistics, confidence = (
        ClassStatistics.empty(classes, 0 if labels else features, device),
        Confidence.empty(classes, device),
    )
    queries = [ClassStatistics.empty(classes, adapter.backbone.width, device) for _ in adapter.head.queries]
    return LearningState(statistics, confidence, blocks, {}, [], queries, ImageIndex.empty(), labels, normal)


def _tensors(adapter: Adapter, state: LearningState) -> dict[str, Tensor]:
    owners = [(state.statistics, STATISTICS_KEYS), (state.confidence, CONFIDENCE_KEYS)]
    tensors = {key: getattr(owner, name) for owner, keys in owners for key, name in keys.items()}
    for bank, block in zip(adapter.banks, state.blocks, strict=True):
        tensors.update(
            zip((key.format(bank.index) for key in BLOCK_KEYS), block.tensors(adapter.backbone.width), strict=True)
        )
    for slot, statistics in enumerate(state.queries):
        tensors |= {QUERY_PREFIX.format(slot) + name: tensor for name, tensor in vars(statistics).items()}
    for prefix, sums in _sums(state).items():
        tensors |= {f"{prefix}.{name}": _packed(own) if name == "moments" else own for name, own in vars(sums).items()}
    return tensors | state.planner


def _sums(state: LearningState) -> dict[str, Any]:
    """What an adapter of several labels or with a normal class keeps, by the prefix of its keys."""
    return {prefix: own for prefix, own in {"labels": state.labels, "normal": state.normal}.items() if own}


def _packed_size(squares: Tensor) -> int:
    return squares.shape[1] * (squares.shape[1] + 1) // 2


def _packed(squares: Tensor) -> Tensor:
    return torch.stack(list(map(_triangle, squares))) if len(squares) else squares.new_zeros(0, _packed_size(squares))


def _unpacked(triangles: Tensor, side: int) -> Tensor:
    return torch.stack([_symmetric(own, side) for own in triangles]) if len(triangles) else torch.zeros(0, side, side)


def _triangle(square: Tensor) -> Tensor:
    """The scatter is nearly all of the state, and half of it says nothing new."""
    return torch.cat([square.new_zeros(0), *(row[start:] for start, row in enumerate(square))])


def _symmetric(triangle: Tensor, side: int) -> Tensor:
    square = triangle.new_zeros(side, side)
    for start, row in enumerate(triangle.split(list(range(side, 0, -1))) if side else ()):
        square[start, start:] = row
    for start in range(0, side, STRIP):  # a whole transpose would miss the CPU's caches at every step
        square[start:, start : start + STRIP] += square[start : start + STRIP, start:].triu(1).T
    return square


def require_shapes(stored: dict[str, Tensor], expected: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse stored tensors that are missing, surplus, of another shape or type, or not finite."""

    def fits(key: str) -> bool:
        tensor = stored[key]
        return tensor.shape == expected[key] and tensor.dtype == torch.float32 and bool(tensor.sum().isfinite())

    wrong = sorted(key for key in {*stored, *expected} if key not in stored or key not in expected or not fits(key))
    require(not wrong, f"{STATE_NAME} is damaged at {shortlist(wrong, 3)}; copy or download the adapter again")
