"""A backbone whose linear layers multiply in bfloat16. All between them stays in float32."""

from typing import Any

from torch import Tensor, nn

from nhlora_hf.backbones.registry import backbone_of


def multiply_in_bfloat16(model: Any) -> None:
    """Autocast would cast each frozen weight at every step, and a CPU's bfloat16 attention has a slow backward pass."""
    for name, layer in backbone_of(model).blocks.named_modules():
        if isinstance(layer, nn.Linear):
            layer.bfloat16().register_forward_pre_hook(_narrow)
            if not name.endswith("fc1"):  # its output is the widest, and only passes to the next linear layer
                layer.register_forward_hook(_widen)


def _narrow(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].bfloat16()


def _widen(layer: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    return outputs.float()
