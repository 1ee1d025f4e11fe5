"""Everything that further learning needs, as objects during a task and as flat tensors in between."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.errors import require, shortlist
from nhlora_hf.plasticity.history import HORIZON, History
from nhlora_hf.plasticity.moments import Moments
from nhlora_hf.plasticity.planner import Planner
from nhlora_hf.plasticity.prefix_gain import GAINS
from nhlora_hf.plasticity.spread import Spread
from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.state import STATE_NAME

QUANTILES = 20


@dataclass
class BlockMemory:
    slots: list[Spread]  # of the images that each slot was trained on
    routing: Tensor  # [classes, slots]: each class's mean routing
    core_images: float = 0.0

    def tensors(self, width: int) -> dict[str, Tensor]:
        spreads = [torch.stack([s.mean, s.variance, s.class_variance]) for s in self.slots]
        return {
            "sizes": torch.tensor([[s.images, s.classes] for s in self.slots]).reshape(-1, 2),
            "spreads": torch.stack(spreads) if spreads else torch.zeros(0, 3, width),
            "routing": self.routing,
            "core_images": torch.tensor(self.core_images),
        }

    @classmethod
    def read(cls, sizes: Tensor, spreads: Tensor, routing: Tensor, core_images: Tensor) -> Self:
        slots = [Spread(*size, *spread.unbind()) for size, spread in zip(sizes.tolist(), spreads, strict=True)]
        return cls(slots, routing, float(core_images))


@dataclass
class Confidence:
    """How each class's held-out images scored, in units that stay comparable as the head changes."""

    images: Tensor  # [classes]: how many were scored
    quantiles: Tensor  # [classes, QUANTILES] of the top cosine over its class's unit
    log_scale: Tensor  # [classes]: the best softmax scale, times the mean unit
    units: Tensor  # [classes], under the present head
    gain_losses: Tensor  # [classes, GAINS]: their summed log loss under each gain of the prefix features


@dataclass
class Memory:
    moments: Moments
    confidence: Confidence
    blocks: list[BlockMemory]
    history: History
    planner: Planner
    log: list[dict[str, Any]]

    @classmethod
    def load(cls, adapter: Adapter) -> Self:
        """A working copy: the adapter's state changes only on `commit`."""
        memory, state = cls._blank(adapter), adapter.state
        if not state.log:
            return memory
        stored = {"moments.discounted": memory.moments.discounted} | state.tensors  # format 1 has none
        _check(stored, memory._tensors(adapter))

        def group(prefix: str) -> dict[str, Tensor]:
            own = {key: tensor for key, tensor in stored.items() if key.startswith(prefix)}
            return {key.removeprefix(prefix): tensor.to(adapter.device, copy=True) for key, tensor in own.items()}

        memory.planner.load_state_dict(group("planner."))
        return cls(
            Moments(**group("moments.")),
            Confidence(**group("confidence.")),
            [BlockMemory.read(**group(f"block.{bank.index}.")) for bank in adapter.banks],
            History(**group("history.")),
            memory.planner,
            list(state.log),
        )

    @property
    def served_unlabeled(self) -> bool:
        """Then a slot may have images that no stored routing speaks for."""
        return any(entry.get("unlabeled") for entry in self.log)

    def commit(self, adapter: Adapter) -> None:
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in self._tensors(adapter).items()}
        adapter.commit(tensors, self.log)

    def add_classes(self, count: int) -> None:
        for owner, name in self._per_class():
            tensor = getattr(owner, name)
            setattr(owner, name, F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, count)))

    def keep_classes(self, rows: Tensor) -> None:
        for owner, name in self._per_class():
            setattr(owner, name, getattr(owner, name)[rows])

    def forget(self, rows: Tensor) -> None:
        for owner, name in self._per_class():
            getattr(owner, name)[rows] = 0

    def add_routing(self, rows: Tensor, counts: Tensor, routing: list[Tensor]) -> None:
        """Average in the mean routing of `counts` more images. Call it before the moments count them."""
        share = (counts / (counts + self.moments.counts[rows]))[:, None]
        for block, new in zip(self.blocks, routing, strict=True):
            block.routing[rows] = block.routing[rows].lerp(new, share)

    def _per_class(self) -> list[tuple[object, str]]:
        return [
            (self.moments, "counts"),
            (self.moments, "means"),
            *((self.confidence, name) for name in vars(self.confidence)),
            *((block, "routing") for block in self.blocks),
        ]

    @classmethod
    def _blank(cls, adapter: Adapter) -> Self:
        (classes, features), banks = adapter.head.weight.shape, adapter.banks
        with torch.device(adapter.device):
            nowhere = Spread(0.0, 0.0, *torch.zeros(3, adapter.backbone.width))
            blocks = [BlockMemory([nowhere] * len(b.ranks), torch.zeros(classes, len(b.ranks))) for b in banks]
            shapes = [(), (QUANTILES,), (), (), (len(GAINS),)]
            confidence = Confidence(*(torch.zeros(classes, *shape) for shape in shapes))
            history = History.empty(len(banks))
        planner = Planner(len(banks)).to(adapter.device)
        return cls(Moments.empty(classes, features, adapter.device), confidence, blocks, history, planner, [])

    def _tensors(self, adapter: Adapter) -> dict[str, Tensor]:
        groups = {
            "moments": vars(self.moments),
            "confidence": vars(self.confidence),
            "history": vars(self.history),
            "planner": self.planner.state_dict(),
        }
        for bank, block in zip(adapter.banks, self.blocks, strict=True):
            groups[f"block.{bank.index}"] = block.tensors(adapter.backbone.width)
        return {f"{prefix}.{key}": tensor for prefix, group in groups.items() for key, tensor in group.items()}


def _check(stored: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    tasks = min(stored.get("history.states", torch.zeros(0)).shape[:1], (HORIZON,))

    def fits(key: str) -> bool:
        shape = (*tasks, *expected[key].shape[1:]) if key.startswith("history.") else expected[key].shape
        return stored[key].shape == shape and stored[key].dtype == torch.float32 and bool(stored[key].isfinite().all())

    wrong = sorted(key for key in {*stored, *expected} if key not in stored or key not in expected or not fits(key))
    require(not wrong, f"{STATE_NAME} is damaged at {shortlist(wrong, 3)}; copy or download the adapter again")
