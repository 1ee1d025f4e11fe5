"""`ViewMethod`: adapters and projection heads that train on two views of each image, and have no classifier."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from nhlora_hf.baselines.lora import Lora
from nhlora_hf.fields import check_range
from nhlora_hf.representation.host import Host

MAX_BUFFER = 20_000


def perceptron(*widths: int, norm: bool = True) -> nn.Sequential:
    """It always normalises by the batch: it serves only training, where it sees the views of all processes."""
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after), *[nn.BatchNorm1d(after, track_running_stats=False)] * norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def per_view(head: Any, views: Tensor) -> Tensor:
    """Apply a head to [N, 2, d]."""
    return head(views.flatten(0, 1)).unflatten(0, (-1, 2))


@dataclass
class ChoiceOfAdapters:
    adapters: Literal["lora", "nhlora"] = "lora"


class ViewMethod(Lora):
    @dataclass
    class Options(Lora.Options):
        projector_width: int = 2048
        projector_warmup: int = 8
        least_area: float = 0.2
        flip: bool = True

        def __post_init__(self) -> None:
            super().__post_init__()
            check_range(self, "projector_width", 4, 8192)
            check_range(self, "projector_warmup", 0)
            check_range(self, "least_area", 0.01, 1)

    training_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 2e-4}
    has_classifier = False
    host: Host | None = None
    objective: Any

    def make_heads(self) -> dict[str, nn.Module]:
        """A `projector`, and any others."""
        raise NotImplementedError

    def build_adapters(self) -> None:
        if isinstance(self.options, ChoiceOfAdapters) and self.options.adapters == "nhlora":
            self.host = Host(self.base, self.layers)
        else:
            super().build()

    def build(self) -> None:
        self.build_adapters()
        self.memory: Any = nn.ModuleDict(self.make_heads())

    def trainable(self) -> Iterable[nn.Parameter]:
        """The adapters' weights. With NH-LoRA, its planner chooses them."""
        return () if self.host else super().trainable()

    def active_rank(self) -> int:
        return self.host.adapter.active_rank if self.host else super().active_rank()

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        with self.host.adapter.switched_off() if self.host else super().switched_off():
            yield

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | (self.host.tensors() if self.host else {})

    def take_shape(self, log: list[Any], tensors: dict[str, Tensor]) -> None:
        if self.host:
            self.host.take_shape(log, tensors)
            self.requires_grad_(False)
