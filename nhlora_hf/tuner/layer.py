"""The adapted linear layer.

The core is a LoRA update that all images share, and each slot is one that a router applies to some images. With the
core's gate g and the router's weight w_s(x) of each slot s, the layer computes

    y = W x + g B_core A_core x + sum over s of w_s(x) B_s A_s x

`NHLoraLinear` wraps the frozen W, and `Factors` holds one adapter's A and B. The block's `Router` computes g and w_s
once, as the block starts, and hands them to all its layers as a `Mix`. In the code, A is also called `down` and B `up`.
There is no `lora_alpha / r` factor: the learning rate alone sets how fast an update grows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from nhlora_hf.errors import NHLoraError

MERGE_REFUSAL = (
    "NH-LoRA cannot be merged into the base weights: routing depends on the image, so no single matrix "
    "stands for the adapter. Keep the adapter loaded, or call unload() for the bare model"
)
GATHER_COST = 64  # copying a rank for one image takes about as long as applying it to this many tokens


@dataclass
class Mix:
    """How each image combines the ranks of a block's core and slots."""

    coefficients: Tensor  # [B, total rank]: gate and routing; 0 for a rank that the paper's planner has switched off
    columns: Tensor | None = None  # [B, used ranks]: indices into `coefficients`, if an image uses only some slots
    slots: list[int] | None = None  # if given, the coefficients cover only the core and these slots

    def columns_to_gather(self, tokens: int) -> Tensor | None:
        if self.columns is None:
            return None
        total, used = self.coefficients.shape[1], self.columns.shape[1]
        return self.columns if (total - used) * tokens > GATHER_COST * used else None


class AdapterPart(nn.Module):
    """One adapter's tensors in one layer. `trainable` names those that may train; the rest stay frozen."""

    def __init__(self) -> None:
        super().__init__()
        self.trainable: set[str] = set()

    def set_trainable(self, names: set[str]) -> None:
        self.trainable = names
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in names)


class NHLoraLayer(nn.Module, BaseTunerLayer):
    """Base of the adapted layers, routers and head, so that PEFT saves, switches and deletes them alike."""

    adapter_layer_names = ("nhlora_parts",)
    active_adapters: list[str]
    _disable_adapters: bool

    def __init__(self, base_layer: nn.Module | None, anchor: nn.Module) -> None:
        """The parts live on `anchor`'s device."""
        super().__init__()
        self._anchor = (anchor,)  # in a tuple, so that it is no child of ours
        if base_layer is not None:
            self.base_layer = base_layer
        self.nhlora_parts = nn.ModuleDict()

    @property
    def part(self) -> Any:
        """The active adapter's part, or None where it has none or adapters are off."""
        names = self.active_adapters
        if self.disable_adapters or not names or names[0] not in self.nhlora_parts:
            return None
        return self.nhlora_parts[names[0]]

    def set_adapter(self, adapter_names: str | list[str], inference_mode: bool = False) -> None:
        if not isinstance(adapter_names, str) and len(adapter_names) > 1:
            raise NHLoraError("one NH-LoRA adapter can be active at a time, as each has its own head")
        super().set_adapter(adapter_names, inference_mode)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        raise NHLoraError(MERGE_REFUSAL)

    def _freeze_non_trainable_peft_weights(self, adapter_names: object = None) -> None:
        # PEFT unfreezes a whole adapter whenever it activates one.
        parts: Any = self.nhlora_parts.values()
        for part in parts:
            for name, parameter in part.named_parameters():
                if name not in getattr(part, "trainable", ()):
                    parameter.requires_grad_(False)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        # Parts stay in float32 whatever the base's type.
        if adapter_name in self.nhlora_parts:
            part = self.nhlora_parts[adapter_name]
            if not any(parameter.is_meta for parameter in part.parameters()):
                part.to(device or next(self._anchor[0].parameters()).device)


def fresh_down(rank: int, width: int) -> Tensor:
    """LoRA's initialisation of A, drawn on the CPU so that a seed gives the same on every device."""
    return torch.empty(rank, width).uniform_(-(width**-0.5), width**-0.5)


class Factors(AdapterPart):
    """The low-rank weights of one linear layer: A [rank, in] and B [out, rank], for the core (`shared_`) and each slot.

    All the A are stacked into one matrix and all the B into another, so any number of slots takes two products.
    `Mix.coefficients` holds g or w_s(x) for each of the stacked ranks.
    """

    def __init__(self, in_features: int, out_features: int, shared_rank: int, slot_ranks: list[int]) -> None:
        super().__init__()
        self.shared_A = nn.Parameter(fresh_down(shared_rank, in_features))
        self.shared_B = nn.Parameter(torch.zeros(out_features, shared_rank))
        # These zeros only await loading. A new slot gets its A from `fresh_down`, through `Bank.fresh`.
        self.slot_A = nn.ParameterList(torch.zeros(rank, in_features) for rank in slot_ranks)
        self.slot_B = nn.ParameterList(torch.zeros(out_features, rank) for rank in slot_ranks)
        self.set_trainable({"shared_A", "shared_B"})

    def extra_repr(self) -> str:
        return f"shared_rank={len(self.shared_A)}, slot_ranks={[len(down) for down in self.slot_A]}"

    def forward(self, inputs: Tensor, mix: Mix, outputs: Tensor) -> Tensor:
        """Add the update for `inputs` [B, T, in] to the frozen layer's `outputs` [B, T, out]."""
        slots = range(len(self.slot_A)) if mix.slots is None else mix.slots
        down = torch.cat([self.shared_A, *(self.slot_A[slot] for slot in slots)])
        if not len(down):
            return outputs
        up = torch.cat([self.shared_B, *(self.slot_B[slot] for slot in slots)], dim=1).to(outputs.dtype).T
        if inputs.dtype == torch.bfloat16:
            down = down.bfloat16()
        inputs = inputs.to(down.dtype)
        in_place = not torch.is_grad_enabled()

        columns = mix.columns_to_gather(inputs.shape[1])
        if columns is None:
            hidden = (F.linear(inputs, down) * mix.coefficients.unsqueeze(1)).to(outputs.dtype)
            add = Tensor.addmm_ if in_place else Tensor.addmm
            return add(outputs.flatten(0, 1), hidden.flatten(0, 1), up).view(outputs.shape)

        # With many slots, it is cheaper to gather only the ranks that each image uses.
        hidden = inputs @ F.embedding(columns, down).mT * mix.coefficients.gather(1, columns).unsqueeze(1)
        add_each = Tensor.baddbmm_ if in_place else Tensor.baddbmm
        return add_each(outputs, hidden.to(outputs.dtype), F.embedding(columns, up.contiguous()))


class NHLoraLinear(NHLoraLayer):
    """A frozen linear layer plus the active adapter's update. `mix` returns the routing of the running batch."""

    def __init__(self, base_layer: nn.Module, mix: Callable[[], Mix]) -> None:
        super().__init__(base_layer, base_layer)
        self.mix = mix

    def forward(self, inputs: Tensor) -> Tensor:
        if self.base_layer.weight.dtype == torch.bfloat16:
            inputs = inputs.bfloat16()  # once, for the frozen layer and the update
        outputs = self.base_layer(inputs)
        if (factors := self.part) is None:
            return outputs
        return factors(inputs, self.mix(), outputs).to(outputs.dtype)


class HeadLayer(NHLoraLayer):
    """Sits at `model.classifier`. A head that the base brought answers only while adapters are off."""

    def forward(self, *inputs: Tensor) -> Any:
        return (self.base_layer if self.part is None else self.part)(*inputs)
