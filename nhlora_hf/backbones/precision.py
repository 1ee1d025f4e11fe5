"""A backbone that multiplies in bfloat16, or for an export in int8. The residual stream and the head stay float32."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.defaults import PRECISIONS
from nhlora_hf.errors import require_known

logger = logging.getLogger(__name__)

BFLOAT16_ATTENTION = "nhlora_bfloat16"
MAX_PLAIN_TOKENS = 600  # the weights of plain attention take memory in the square of this

MIN_WIDTH = 192  # ViT-Tiny's. In a narrower backbone there is little to multiply, and as much to cast
LEVELS = 127
MIXED = 32  # channels that are rotated together


def bfloat16_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[B, heads, T, head_dim] each -> [B, T, heads, head_dim], in the type of `query`."""
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    queries, keys, values = (own.bfloat16() for own in (query * scale, key, value))
    if query.is_cpu and attention_mask is None and query.shape[2] <= MAX_PLAIN_TOKENS:
        # On a CPU, two plain products take half the time of torch's fused kernel, forwards and backwards.
        weights = (queries.contiguous() @ keys.contiguous().mT).softmax(dim=3)
        attended = F.dropout(weights, dropout) @ values.contiguous()
    else:
        attended = F.scaled_dot_product_attention(queries, keys, values, attention_mask, dropout, scale=1.0)
    return attended.transpose(1, 2).to(query.dtype, memory_format=torch.contiguous_format), None


AttentionInterface.register(BFLOAT16_ATTENTION, bfloat16_attention)
AttentionMaskInterface.register(BFLOAT16_ATTENTION, AttentionMaskInterface()["sdpa"])


def has_bfloat16_units(device: torch.device) -> bool:
    """Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    is_usable = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return is_usable and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_wide(width: int) -> bool:
    """Whether a backbone has enough to multiply to gain from another precision or runtime."""
    return width >= MIN_WIDTH


def chosen_precision(asked: str, device: torch.device, width: int) -> str:
    """What `asked` comes to, for a backbone of this width."""
    require_known([asked], PRECISIONS, "precision")
    if asked == "auto":
        return "bfloat16" if has_bfloat16_units(device) and is_wide(width) else "float32"
    if asked == "bfloat16" and not has_bfloat16_units(device):
        logger.warning("torch finds no bfloat16 units on this device, so float32 would probably be faster")
    return asked


class Precision:
    """Switches a backbone's frozen layers. It keeps their float32 weights, so that the way back loses nothing."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.name, self._undo = backbone, "float32", ExitStack()

    def set(self, name: str) -> None:
        if name == self.name:
            return
        self._undo.close()
        self.name = name
        if name == "bfloat16":
            config = self.backbone.encoder.config
            self._undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            _attend_in_bfloat16(self.backbone)
        for path, layer in _linear_layers(self.backbone):
            if name == "bfloat16":
                self._undo.callback(_restore, layer, [weight.data.cpu() for weight in layer.parameters()])
                for hook in _in_bfloat16(path, layer):
                    self._undo.callback(hook.remove)
            elif name == "int8":
                _in_int8(layer)
                for attribute in ("rotation", "levels", "steps", "forward"):
                    self._undo.callback(delattr, layer, attribute)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        before = self.name
        try:
            self.set(name)
            yield
        finally:
            self.set(before)


def multiply_in_bfloat16(model: Any) -> None:
    """For good. Autocast would cast each weight at every step."""
    backbone = backbone_of(model)
    _attend_in_bfloat16(backbone)
    for path, layer in _linear_layers(backbone):
        _in_bfloat16(path, layer)


def _attend_in_bfloat16(backbone: Backbone) -> None:
    config = backbone.encoder.config
    if config._attn_implementation == "sdpa":  # any other is the user's choice
        config._attn_implementation = BFLOAT16_ATTENTION


def _linear_layers(backbone: Backbone) -> list[tuple[str, nn.Linear]]:
    layers = [(path, layer) for path, layer in backbone.blocks.named_modules() if isinstance(layer, nn.Linear)]
    return [(path, layer) for path, layer in layers if layer.weight.dtype == torch.float32]


def _in_bfloat16(path: str, layer: nn.Linear) -> list[Any]:
    hooks = [layer.bfloat16().register_forward_pre_hook(_narrow)]
    if not path.removesuffix(".base_layer").endswith("fc1"):  # its output is the widest, and only passes to fc2
        hooks.append(layer.register_forward_hook(_widen))
    return hooks


def _restore(layer: nn.Linear, originals: list[Tensor]) -> None:
    for weight, original in zip(layer.parameters(), originals, strict=True):
        weight.data = original.to(weight.device)


def _narrow(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].bfloat16()


def _widen(layer: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
    return outputs.float()


def _in_int8(layer: Any) -> None:
    """A few channels of a ViT dwarf the rest, and would take all the levels. Rotating both factors spreads them."""
    rotation = _hadamard(math.gcd(layer.in_features, MIXED))
    weight = _rotated(layer.weight.detach(), rotation).T
    steps = weight.abs().amax(dim=0).clamp_min(1e-12) / LEVELS
    layer.register_buffer("rotation", rotation, persistent=False)
    layer.register_buffer("levels", (weight / steps).round().to(torch.int8).contiguous(), persistent=False)
    layer.register_buffer("steps", steps, persistent=False)
    layer.forward = partial(_multiply_in_int8, layer)


def _hadamard(side: int) -> Tensor:
    """Sylvester's orthogonal matrix, for a power of two."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    return torch.ones(1, 1) if side == 1 else torch.kron(pair, _hadamard(side // 2))


def _rotated(rows: Tensor, rotation: Tensor) -> Tensor:
    return (rows.unflatten(-1, (-1, len(rotation))) @ rotation).flatten(-2)


def _multiply_in_int8(layer: Any, inputs: Tensor) -> Tensor:
    """Each token has a scale of its own. The usual dynamic quantisation shares one across the batch."""
    inputs = _rotated(inputs, layer.rotation)
    steps = inputs.abs().amax(dim=-1, keepdim=True).clamp_min(1e-12) / LEVELS
    if torch.onnx.is_in_onnx_export():
        products = _onnx_products(inputs / steps, layer.levels)
    else:
        levels = (inputs / steps).round_().to(torch.int8)
        products = torch._int_mm(levels.flatten(0, -2), layer.levels).unflatten(0, inputs.shape[:-1])
    outputs = products.float() * layer.steps * steps
    return outputs if layer.bias is None else outputs + layer.bias


def _onnx_products(inputs: Tensor, levels: Tensor) -> Tensor:
    """Both sides are unsigned: with signed weights, ONNX Runtime's sums saturate on a CPU without VNNI."""
    symbolic, zero = torch.onnx.ops.symbolic, torch.tensor(128, dtype=torch.uint8)
    rounded = symbolic("QuantizeLinear", (inputs, torch.tensor(1.0), zero), dtype=torch.uint8, shape=inputs.shape)
    weights, shape = (levels.int() + 128).to(torch.uint8), (*inputs.shape[:-1], levels.shape[1])
    return symbolic("MatMulInteger", (rounded, weights, zero, zero), dtype=torch.int32, shape=shape)
