"""`Adapter`: the handle through which the rest of the package reads and changes a model's active adapter."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from nhlora_hf.backbones.families import backbone_of
from nhlora_hf.backbones.signature import require_same_base
from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.heads.base import Head
from nhlora_hf.heads.features import Batch, Pooling, join_features, query_inputs
from nhlora_hf.tuner.bank import Bank
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.forward import Encoding, cache_sized, encode_cached, pooling_of, portable_key, run_frozen_blocks
from nhlora_hf.tuner.layer import HeadLayer
from nhlora_hf.tuner.model import build_parts, publish_labels
from nhlora_hf.tuner.record import FORMAT_VERSION, fingerprint
from nhlora_hf.tuner.state import ContinualState, StateSource


@contextmanager
def eval_no_grad(model: torch.nn.Module) -> Iterator[None]:
    """No dropout and no gradients."""
    training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(training)


@contextmanager
def switched_off(model: torch.nn.Module) -> Iterator[None]:
    """The bare backbone, under any PEFT tuner. Unlike PEFT's `disable_adapter`, it leaves `requires_grad` alone."""
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


@dataclass
class Snapshot:
    config: NHLoraConfig
    tensors: dict[str, Tensor]


class Adapter:
    def __init__(self, model: Any) -> None:
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model
        head = getattr(self.model, "classifier", None)
        require(
            isinstance(head, HeadLayer) and head.part is not None,
            "the model has no active NH-LoRA adapter; wrap it with get_peft_model(model, NHLoraConfig())",
        )
        self.name: str = self.model.classifier.active_adapters[0]
        self.backbone = backbone_of(self.model)

    @property
    def config(self) -> NHLoraConfig:
        return self.model.peft_config[self.name]

    @property
    def head(self) -> Head:
        return self.model.classifier.nhlora_parts[self.name]

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def banks(self) -> list[Bank]:
        banks = []
        for index in self.config.layers_to_transform or []:
            block = self.backbone.blocks[index]
            paths = self.backbone.projections(index, self.config.target_modules)
            layers = [block.get_submodule(path).nhlora_parts[self.name] for path in paths]
            banks.append(Bank(index, block.router.nhlora_parts[self.name], layers))
        return banks

    @property
    def active_rank(self) -> int:
        return sum(self.config.core_rank + sum(bank.ranks) for bank in self.banks)

    @property
    def has_slot_ranks(self) -> bool:
        """Without any, the routing changes no feature."""
        return any(any(bank.ranks) for bank in self.banks)

    @property
    def state(self) -> ContinualState:
        state = self.config.state_source.get()
        if state is None or (self.config.task_index and not state.log):
            raise NHLoraError(
                f"this adapter came without its {STATE_NAME}, so it can only predict. Load it with PeftModel or "
                "Classifier.load. If it is from a public push, ask its owner to push it with --learnable"
            )
        require(
            not state.log or state.log[-1].get("fingerprint") == self.config.fingerprint,
            f"{STATE_NAME} belongs to another adapter; restore the file that was saved with this one",
        )
        return state

    @torch.no_grad()
    def frozen_blocks(self, pixel_values: Tensor) -> Tensor:
        """One tensor, which can be cached: the pooled patches, then the tokens."""
        backbone, pixels = self.backbone, pixel_values.to(self.device)
        numbers = pixels.shape[2:].numel() // backbone.patch_size**2 * backbone.width
        parts = (run_frozen_blocks(backbone, self.config, own) for own in cache_sized(pixels, numbers))
        return torch.cat([torch.cat([*patches, tokens], dim=1) for patches, tokens in parts])

    @property
    def pooling(self) -> Pooling:
        return pooling_of(self.backbone, self.config)

    @property
    def adapted_features(self) -> int:
        """How many of the head's features, counted from the first, change in training."""
        return self.backbone.width * (1 + self.pooling.adapted_count)

    def patch_features(self, hidden: Tensor, height: int) -> Tensor:
        return hidden[:, : self.pooling.frozen_count].flatten(1).float()

    def features(self, batch: Batch, encoding: Encoding | None = None) -> Tensor:
        """[B, features]: what the head reads. Pass the batch's `encoding` if it is at hand."""
        encoding = encoding or self.encode(batch.hidden)
        adapted = self.pooling.pool_adapted(self.backbone, encoding.states, batch.height)
        return join_features(encoding.token, [*adapted, batch.patches])

    def query_inputs(self, encoding: Encoding, height: int) -> Tensor:
        """[B, patches, d + 2]: what the query slots attend to, in images that are `height` pixels high."""
        return query_inputs(self.backbone, encoding.states, height)

    def logits(self, batch: Batch) -> Tensor:
        """[B, classes], as the model predicts them."""
        encoding = self.encode(batch.hidden)
        features = self.features(batch, encoding)
        if not self.head.queries:
            return self.head(features)
        return self.head(features, self.head.attend(self.query_inputs(encoding, batch.height)))

    def encode(self, hidden: Tensor) -> Encoding:
        return encode_cached(self.backbone, self.config, hidden)

    def eval_no_grad(self) -> AbstractContextManager[None]:
        return eval_no_grad(self.model)

    def switched_off(self) -> AbstractContextManager[None]:
        return switched_off(self.model)

    def tensors(self) -> dict[str, Tensor]:
        own = f".nhlora_parts.{self.name}."
        return {portable_key(key): tensor for key, tensor in self.model.state_dict().items() if own in key}

    def saved_tensors(self) -> dict[str, Tensor]:
        """Under the names that `save_pretrained` gives them."""
        tensors = get_peft_model_state_dict(self.model, adapter_name=self.name, save_embedding_layers=False)
        return {f"base_model.model.{key}": tensor.cpu().contiguous() for key, tensor in tensors.items()}

    def saved_config(self) -> NHLoraConfig:
        """As `save_pretrained` writes it, so that `AutoPeftModel` finds the base's class."""
        config, base = copy.deepcopy(self.config), type(self.model)
        config.inference_mode = True
        config.preprocessing = None  # whoever writes the folder brings the processor
        config.auto_mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
        return config

    def add_classes(self, names: list[str]) -> None:
        config, rows = self.config, self.config.row_names
        config.classes = [*config.classes, *names]
        config.name_rows([*rows, *names])
        config.class_ids = [*config.class_ids, *range(config.next_class_id, config.next_class_id + len(names))]
        config.next_class_id += len(names)
        self.sync()

    def sync(self) -> None:
        """Record the live structure in the config, from which every loader rebuilds it."""
        self.config.slot_ranks = {str(bank.index): list(bank.ranks) for bank in self.banks}
        self.config.query_slots = len(self.head.queries)
        self.config.check_size(self.backbone.width)
        self.head.group_rows(self.config.row_classes)
        publish_labels(self.model, self.config)

    def advance(self) -> None:
        """Make this adapter the child of what it was."""
        self.config.parent_fingerprint = self.config.fingerprint
        self.config.task_index += 1

    def commit(self, tensors: dict[str, Tensor], log: list[dict[str, Any]]) -> None:
        """Store the continual state, and tie it to the weights as they are now."""
        self.sync()
        config = self.config
        config.format_version = FORMAT_VERSION
        config.base_signature = config.base_signature or self.model.forward.base_signature
        config.fingerprint = fingerprint(config.task_index, config.classes, self.tensors(), config.row_classes)
        log = [*log[:-1], log[-1] | {"fingerprint": self.config.fingerprint}]
        self.config.state_source = StateSource(ContinualState(tensors, log))

    def take_snapshot(self) -> Snapshot:
        return Snapshot(copy.deepcopy(self.config), {key: tensor.clone() for key, tensor in self.tensors().items()})

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Become `snapshot`, which adapts the same layers but may have other slots and classes."""
        self.rebuild(snapshot.config)
        for key, tensor in self.tensors().items():
            tensor.copy_(snapshot.tensors[key])
        self.model.forward.unverified.discard(self.name)

    def load(self, stored: Snapshot) -> None:
        """As `restore_snapshot`, for what was read from files, and so may be damaged."""
        names = stored.config.base_model_name_or_path or "", self.model.name_or_path
        require_same_base(stored.config.base_signature, self.model.forward.base_signature, *names)
        self.rebuild(stored.config)
        set_peft_model_state_dict(self.model, stored.tensors, self.name)

    def rebuild(self, config: NHLoraConfig) -> None:
        """Take the shapes that `config` declares, without their values."""
        config = copy.deepcopy(config)
        config.inference_mode = self.config.inference_mode
        self.model.peft_config[self.name] = config
        build_parts(self.model, config, self.name)
        self.sync()

    def working_copy(self) -> Self:
        """A copy for prediction, whose weights can be replaced without touching these. Until then they share memory."""
        shared = {id(weight): torch.nn.Parameter(weight.data, False) for weight in self.model.parameters()}
        return type(self)(copy.deepcopy(self.model, shared).eval())

    def fold_lone_slots(self) -> None:
        """In a working copy: where a block has no routing to do, add its update to the frozen weights."""
        for bank in self.banks:
            if len(bank.ranks) > 1:
                continue
            for path in self.backbone.projections(bank.index, self.config.target_modules):
                layer = self.backbone.blocks[bank.index].get_submodule(path)
                factors, weight = layer.nhlora_parts.pop(self.name), layer.base_layer.weight
                update = bank.routes.gate * factors.shared_B @ factors.shared_A
                update += sum(up @ down for up, down in zip(factors.slot_B, factors.slot_A, strict=True))
                weight.data = (weight.data + update).to(weight.dtype)

    def teacher(self) -> Self:
        """A frozen copy of the adapter on the same backbone weights."""
        shared = {id(weight): weight for name, weight in self.model.named_parameters() if "nhlora_" not in name}
        return type(self)(copy.deepcopy(self.model, shared).eval())
