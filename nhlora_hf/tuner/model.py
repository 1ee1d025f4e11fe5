"""`NHLoraModel`: injection into a backbone, and the PEFT hooks for saving and loading."""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from peft import mapping
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from nhlora_hf.backbones.base import Backbone
from nhlora_hf.backbones.families import backbone_of, without_wrappers
from nhlora_hf.backbones.loading import pin_commit
from nhlora_hf.backbones.signature import require_same_base, signature
from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.heads.anomaly import PatchGaussians
from nhlora_hf.heads.lda import HEADS
from nhlora_hf.heads.multi_label import MultiLabelHead
from nhlora_hf.heads.queries import QuerySlot
from nhlora_hf.tuner.config import NHLoraConfig, NHLoraPeftType
from nhlora_hf.tuner.forward import AdaptedForward, portable_key
from nhlora_hf.tuner.layer import MERGE_REFUSAL, Factors, HeadLayer, NHLoraLayer, NHLoraLinear
from nhlora_hf.tuner.record import require_own_weights
from nhlora_hf.tuner.router import Router, Routes


class NHLoraModel(BaseTuner):
    prefix = "nhlora_"
    tuner_layer_cls = NHLoraLayer
    target_module_mapping: ClassVar[dict[str, list[str]]] = {}

    def inject_adapter(self, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        backbone = backbone_of(model)
        # Learning writes to the config, and the caller may use theirs for another model.
        config = self.peft_config[adapter_name] = copy.deepcopy(self.peft_config[adapter_name])
        found = signature(backbone)
        _fit_to_backbone(config, backbone, found)
        _record_base(config, model)
        self._targets = {
            f"{backbone.blocks_path}.{index}.{path}": index
            for index in config.layers_to_transform
            for path in backbone.projections(index, config.target_modules)
        }
        kwargs["state_dict"] = None  # the config, not the checkpoint, says what to build
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        model.forward.base_signature = found
        build_parts(model, config, adapter_name)
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def _check_target_module_exists(self, peft_config: NHLoraConfig, key: str) -> bool:
        return key in self._targets

    def _create_and_replace(
        self,
        peft_config: NHLoraConfig,
        adapter_name: str,
        target: nn.Module,
        target_name: str,
        parent: nn.Module,
        current_key: str,
        parameter_name: str | None = None,
    ) -> None:
        backbone, index = backbone_of(self.model), self._targets[current_key]
        block = backbone.blocks[index]
        if not hasattr(block, "router"):
            block.router = Router(*backbone.first_and_last_module(index))
        if not isinstance(target, NHLoraLinear):
            setattr(parent, target_name, NHLoraLinear(target, block.router.mix))
        if not isinstance(getattr(self.model, "classifier", None), HeadLayer):
            self.model.classifier = HeadLayer(getattr(self.model, "classifier", None), backbone.final_norm)
            self.model.forward = AdaptedForward(self.model)

    def set_adapter(self, adapter_name: str | list[str], inference_mode: bool = False) -> None:
        super().set_adapter(adapter_name, inference_mode)
        self._publish_labels()

    def delete_adapter(self, adapter_name: str) -> None:
        super().delete_adapter(adapter_name)
        self._publish_labels()

    def _publish_labels(self) -> None:
        if self.active_adapters:
            publish_labels(self.model, self.peft_config[self.active_adapters[0]])

    def _enable_peft_forward_hooks(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        """`PeftModel.forward` shows its own arguments only to this method, and then drops them."""
        require(kwargs.get("alora_offsets") is None, "alora_offsets is for activated LoRA; leave it out")
        others = sorted(set(kwargs.get("adapter_names") or ()) - set(self.active_adapters))
        require(
            not others,
            f"adapter_names cannot choose {shortlist(others)}, since each NH-LoRA adapter has its own classes; call "
            "set_adapter(name) or disable_adapter(), and pass each adapter's images as a batch of their own",
        )
        return nullcontext()

    def add_weighted_adapter(self, *args: Any, **kwargs: Any) -> None:
        raise NHLoraError("NH-LoRA adapters cannot be averaged; join saved ones with Classifier.combine")

    def _check_merge_allowed(self) -> None:
        raise NHLoraError(MERGE_REFUSAL)

    def unload(self) -> nn.Module:
        model = self.model
        for block in backbone_of(model).blocks:
            if hasattr(block, "router"):
                for hook in block.router.hooks:
                    hook.remove()
                del block.router
        if hasattr(model.classifier, "base_layer"):
            model.classifier = model.classifier.base_layer
        else:
            del model.classifier
        model.config.id2label, model.config.label2id, model.config.problem_type = model.forward.base_labels
        del model.forward
        return super().unload()

    @classmethod
    def _get_adapter_state_dict(
        cls, model: nn.Module, config: NHLoraConfig, adapter_name: str, state_dict: dict[str, Tensor], **_: Any
    ) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in state_dict.items() if f".nhlora_parts.{adapter_name}." in key}

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        return key.replace(f".nhlora_parts.{adapter_name}.", ".nhlora_parts.", 1)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: Any, config: NHLoraConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Match tensors whichever class wraps the backbone, and refuse a file that is not whole."""
        live = cls._get_adapter_state_dict(model, config, adapter_name, model.state_dict())
        expected = {portable_key(key): key for key in live}
        found = {without_wrappers(key): tensor for key, tensor in state_dict.items()}
        problems = {
            "lacks": [key for key in expected if key not in found],
            "has unexpected": [key for key in found if key not in expected],
            "has misshapen": [
                key for key in found if key in expected and found[key].shape != live[expected[key]].shape
            ],
            "has non-finite": [key for key, tensor in found.items() if not tensor.isfinite().all()],
        }
        for problem, keys in problems.items():
            require(
                not keys,
                f"the adapter file {problem} tensors ({shortlist(keys, 2)}); it is damaged or belongs to another "
                "config, so load a whole copy under an adapter name that is not in use",
            )
        require_own_weights(config, found)
        (model.get_base_model() if hasattr(model, "get_base_model") else model).forward.unverified.discard(adapter_name)
        return {expected[key]: tensor for key, tensor in found.items()}


def _fit_to_backbone(config: NHLoraConfig, backbone: Backbone, found: dict[str, str]) -> None:
    """Fill in what depends on the backbone, and refuse a config that does not suit it."""
    fingerprint, depth = backbone.fingerprint(), len(backbone.blocks)
    require(
        config.base_fingerprint in (None, fingerprint),
        f"wrong base model: the adapter was trained on {config.base_model_name_or_path or 'a model'} with "
        f"fingerprint {config.base_fingerprint}, but {backbone.encoder.config.name_or_path or 'this model'} has "
        f"{fingerprint}; load the base it was trained on",
    )
    names = config.base_model_name_or_path or "", backbone.encoder.config.name_or_path
    require_same_base(config.base_signature, found, *names)
    config.base_fingerprint = fingerprint
    config.keeps_distances |= not config.task_index  # format 1 has no scores of held-out images to judge them by
    blocks = sorted(set(config.layers_to_transform or config.default_blocks(depth)))
    require(0 <= blocks[0] <= blocks[-1] < depth, f"layers_to_transform must lie between 0 and {depth - 1}")
    require(
        all(blocks[0] <= index < depth for index in config.retention_layers or []),
        f"retention_layers must lie between the first adapted block, {blocks[0]}, and {depth - 1}",
    )
    config.layers_to_transform = blocks
    config.slot_ranks = {str(index): config.slot_ranks.get(str(index), []) for index in blocks}
    config.check_size(backbone.width)


def _record_base(config: NHLoraConfig, model: Any) -> None:
    """Note where the base model is, so that the adapter finds the same one from any directory and on any day."""
    if not config.task_index and model.name_or_path and Path(model.name_or_path).is_dir():
        config.base_model_name_or_path = str(Path(model.name_or_path).resolve())
    if config.revision is None:
        config.revision = pin_commit(model)


def build_parts(model: Any, config: NHLoraConfig, name: str) -> None:
    """Give every layer a part for adapter `name`, in the shapes that the config declares."""
    backbone = backbone_of(model)
    settings = replace(config.head_settings(backbone.width), distances=config.keeps_distances)
    head = (MultiLabelHead if config.multi_label else HEADS[config.head])(settings, len(config.row_names))
    head.group_rows(config.row_classes)
    if config.normal_class is not None:
        head.normal = PatchGaussians(backbone.width)
    head.queries.extend(QuerySlot(backbone.width, len(config.row_names)) for _ in range(config.query_slots))
    parts: list[tuple[NHLoraLayer, nn.Module]] = [(model.classifier, head)]
    for index in config.layers_to_transform or []:
        block, ranks = backbone.blocks[index], config.slot_ranks[str(index)]
        parts.append((block.router, Routes(backbone.width, config, ranks)))
        for path in backbone.projections(index, config.target_modules):
            layer = block.get_submodule(path)
            sizes = layer.base_layer.in_features, layer.base_layer.out_features
            parts.append((layer, Factors(*sizes, config.core_rank, ranks)))
    for module in set(model.modules()) - {layer for layer, _ in parts}:
        if isinstance(module, NHLoraLayer) and name in module.nhlora_parts:
            del module.nhlora_parts[name]  # of a block that the config no longer adapts
    for layer, part in parts:
        layer.nhlora_parts[name] = part
        layer._move_adapter_to_device_of_base_layer(name)
        if config.task_index:
            for tensor in part.state_dict().values():
                tensor.fill_(torch.nan)  # so that a tensor which no loader fills cannot pass for a learnt one
    if config.task_index:
        model.forward.unverified.add(name)


def publish_labels(model: Any, config: NHLoraConfig) -> None:
    """Put the class names where transformers' pipeline reads them."""
    if config.classes:
        model.config.id2label = dict(enumerate(config.classes))
        model.config.label2id = {name: row for row, name in enumerate(config.classes)}
        model.config.problem_type = f"{'multi' if config.multi_label else 'single'}_label_classification"


def register() -> None:
    """`register_peft_method` only takes names from PEFT's closed enum, so fill its three tables directly."""
    mapping.PEFT_TYPE_TO_CONFIG_MAPPING[NHLoraPeftType.NHLORA] = NHLoraConfig
    mapping.PEFT_TYPE_TO_TUNER_MAPPING[NHLoraPeftType.NHLORA] = NHLoraModel
    mapping.PEFT_TYPE_TO_PREFIX_MAPPING[NHLoraPeftType.NHLORA] = NHLoraModel.prefix
