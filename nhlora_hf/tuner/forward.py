"""The forward pass of an adapted model.

PEFT calls the wrapped model and never the tuner, so this replaces the model's `forward` until `unload()`.
"""

import re
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import ImageClassifierOutput

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.backbones.families import backbone_of, without_wrappers
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.heads.anomaly import normal_patches
from nhlora_hf.heads.features import Pooling, join_features, quarter_depths, query_inputs, run_blocks
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.record import require_own_weights
from nhlora_hf.tuner.router import pool

CHUNK_NUMBERS = 800_000  # for each thread: eight images in DINOv2-small at 224 px, which stay in the CPU's cache
NO_OPEN_TASK = """NH-LoRA learns inside a task. With transformers' Trainer, add these lines before trainer.train():
    from nhlora_hf import NHLoraCallback
    trainer.add_callback(NHLoraCallback(trainer))
For a stream of tasks use ContinualTrainer, and in a loop of your own begin_task() and its loss"""


@dataclass
class NHLoraOutput(ImageClassifierOutput):
    """What the model returns under `output_features=True`."""

    features: Any = None  # [B, features]: what the head read
    heat: Any = None  # [B, rows, columns]: how unlike good images each patch is, if there is a normal class


class AdaptedForward:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.backbone = backbone_of(model)
        self.base_labels = (model.config.id2label, model.config.label2id, model.config.problem_type)
        self.base_signature: dict[str, str] = {}  # taken on injection, before any change of precision
        self.unverified: set[str] = set()

    def __call__(
        self,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        hidden: Tensor | None = None,
        output_features: bool = False,
        **options: Any,
    ) -> Any:
        """Classify `pixel_values`. Training passes `hidden` instead, and gets the fields of `Encoding`."""
        head = self.model.classifier
        if head.part is None:
            options |= {} if labels is None else {"labels": labels}
            return type(self.model).forward(self.model, pixel_values, **options)
        name = head.active_adapters[0]
        config = self.model.peft_config[name]
        unknown = [key for key, value in options.items() if value is not None and key not in _OPTIONS]
        require(not unknown, f"an NH-LoRA model cannot follow the argument {shortlist(unknown)}; leave it out")
        if hidden is not None:
            return vars(encode_cached(self.backbone, config, hidden))
        if pixel_values is None:
            raise NHLoraError("pass pixel_values")
        if labels is not None and (not config.classes or (self.model.training and torch.is_grad_enabled())):
            raise NHLoraError(NO_OPEN_TASK)
        if not torch.compiler.is_compiling():
            self.verify(name)

        states = attentions = None
        pooling, height = pooling_of(self.backbone, config), pixel_values.shape[2]
        wants = {key: options.get(key, getattr(self.model.config, key)) for key in _STOCK_OUTPUTS}
        if any(wants.values()) or any(options.get(key) is not None for key in _STOCK_INPUTS):
            outputs = self.backbone.stock_forward(pixel_values, **options | {"output_hidden_states": True})
            token = self.backbone.stock_token(outputs)
            frozen = pooling.pool_frozen(self.backbone, [outputs.hidden_states[d] for d in pooling.frozen], height)
            read = [outputs.hidden_states[depth] for depth in read_depths(self.backbone, config)]
            states, attentions = outputs.hidden_states if wants["output_hidden_states"] else None, outputs.attentions
        else:
            frozen, hidden = run_frozen_blocks(self.backbone, config, pixel_values)
            encoding = encode(self.backbone, config, hidden)
            token, read = encoding.token, encoding.states
        patches = pooling.pool_adapted(self.backbone, read, height) + frozen
        features = join_features(F.normalize(token.float(), dim=1), patches)
        if head.part.queries:
            logits = head(features, head.part.attend(query_inputs(self.backbone, read, height)))
        else:
            logits = head(features)
        loss = None
        if labels is not None and config.multi_label:
            loss = F.binary_cross_entropy_with_logits(logits, labels.float())
        elif labels is not None:
            loss = _loss(logits, labels, options.get("num_items_in_batch"))
        fields = {"loss": loss, "logits": logits, "hidden_states": states, "attentions": attentions}
        result = ImageClassifierOutput(**fields)
        if output_features:
            normal = head.part.normal
            heat = None if normal is None else normal.heat(normal_patches(self.backbone, read, height))
            result = NHLoraOutput(**fields, features=features, heat=heat)
        return result.to_tuple() if options.get("return_dict") is False else result

    def verify(self, name: str) -> None:
        """transformers' own loader checks nothing. It only warns of a missing tensor, which leaves ours at NaN."""
        if name not in self.unverified:
            return
        own = {key: tensor for key, tensor in self.model.state_dict().items() if f".nhlora_parts.{name}." in key}
        for key, tensor in own.items():
            require(
                tensor.isfinite().all(),
                f"adapter tensor {key} was never loaded or is not finite; load a whole copy of the adapter, with "
                "PeftModel.from_pretrained or Classifier.load",
            )
        require_own_weights(self.model.peft_config[name], {portable_key(key): tensor for key, tensor in own.items()})
        self.unverified.discard(name)


def portable_key(key: str) -> str:
    """A live tensor's name without the adapter's name and the classes around the backbone."""
    return re.sub(r"\.nhlora_parts\.[^.]+\.", ".nhlora_parts.", without_wrappers(key), count=1)


_STOCK_OUTPUTS = ("output_hidden_states", "output_attentions")
_STOCK_INPUTS = ("attention_mask", "bool_masked_pos")
# Positions are always fitted to the image, which is what `interpolate_pos_encoding` asks for.
_OPTIONS = (*_STOCK_OUTPUTS, *_STOCK_INPUTS, "return_dict", "interpolate_pos_encoding", "num_items_in_batch")


def _loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    if count is None:
        return F.cross_entropy(logits, labels)
    return F.cross_entropy(logits, labels, reduction="sum") / count


@dataclass
class Encoding:
    token: Tensor  # [B, d]: the final class token, normalised
    retained: Tensor  # [B, retention layers, d]: normalised class tokens for the feature loss
    pooled: Tensor  # [B, adapted blocks, d]: each router's input
    states: list[Tensor]  # [B, T, d] at each of the `read_depths`

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        tokens, retained, pooled, states = zip(*(vars(own).values() for own in parts), strict=True)
        return cls(
            torch.cat(tokens), torch.cat(retained), torch.cat(pooled), list(map(torch.cat, zip(*states, strict=True)))
        )


def pooling_of(backbone: Backbone, config: NHLoraConfig) -> Pooling:
    return Pooling.of_adapter(config.head_pooling, len(backbone.blocks), min(config.layers_to_transform or [0]))


def read_depths(backbone: Backbone, config: NHLoraConfig) -> list[int]:
    """The depths, from the first adapted block's input on, at which the head and its queries read patches."""
    first = min(config.layers_to_transform or [0])
    return [depth for depth in quarter_depths(len(backbone.blocks)) if depth >= first] or [first]


def run_frozen_blocks(backbone: Backbone, config: NHLoraConfig, pixel_values: Tensor) -> tuple[list[Tensor], Tensor]:
    """Their pooled patches, and the tokens that enter the first adapted block. No learning ever changes either."""
    depth, pooling = min(config.layers_to_transform or [0]), pooling_of(backbone, config)
    states = run_blocks(backbone, pixel_values, [depth, *pooling.frozen])
    frozen = [states[read] for read in pooling.frozen]
    return pooling.pool_frozen(backbone, frozen, pixel_values.shape[2]), states[depth]


def encode_cached(backbone: Backbone, config: NHLoraConfig, hidden: Tensor) -> Encoding:
    """`hidden` is what `Adapter.frozen_blocks` gave, so it starts with the pooled patches."""
    tokens = hidden[:, pooling_of(backbone, config).frozen_count :]
    chunks = cache_sized(tokens, tokens.shape[1] * backbone.width)
    parts = [encode(backbone, config, own.to(backbone.encoder.dtype).contiguous()) for own in chunks]
    return parts[0] if len(parts) == 1 else Encoding.joined(parts)


def cache_sized(batch: Tensor, numbers: int) -> tuple[Tensor, ...]:
    """A batch in parts, given how many `numbers` an image's tokens have. A whole batch is a third slower on a CPU."""
    if not batch.is_cpu or torch.compiler.is_compiling():
        return (batch,)
    return batch.split(max(CHUNK_NUMBERS * torch.get_num_threads() // numbers, 1))


def encode(backbone: Backbone, config: NHLoraConfig, hidden: Tensor) -> Encoding:
    adapted, last = config.layers_to_transform or [], len(backbone.blocks) - 1
    tokens, pooled, retained, states, read = hidden, [], [], {}, read_depths(backbone, config)
    for index in range(adapted[0], last + 1):
        if index in read:
            states[index] = tokens
        if index in adapted:
            pooled.append(pool(tokens))
        if index < last:
            tokens = backbone.through(tokens, index, index + 1)
        else:
            tokens = backbone.class_token(tokens, last)[:, None]
        if index in (config.retention_layers or [last]):
            retained.append(backbone.summary(tokens).float())
    return Encoding(
        F.normalize(backbone.summary(tokens).float(), dim=1),
        F.normalize(torch.stack(retained, dim=1), dim=2),
        torch.stack(pooled, dim=1),
        [states[depth] for depth in read],
    )
