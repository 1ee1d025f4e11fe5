"""NH-LoRA's core, slots and routers inside a `Method`. They plan and grow without labels, and keep no class."""

import dataclasses
from typing import Any

from peft import get_peft_model
from torch import Tensor

from nhlora_hf.tuner.adapter import Adapter
from nhlora_hf.tuner.config import NHLoraConfig
from nhlora_hf.tuner.head import Head
from nhlora_hf.tuner.model import build_parts
from nhlora_hf.tuner.state import ContinualState, StateSource

STATE = "memory.nhlora."


class Host:
    def __init__(self, base: Any, layers: list[int]) -> None:
        if not isinstance(getattr(base, "classifier", None), Head):
            get_peft_model(base, NHLoraConfig(layers_to_transform=layers, prefix_features=False))
        self.adapter = Adapter(base)
        self._build({str(index): [] for index in layers})

    def _build(self, slot_ranks: dict[str, list[int]]) -> NHLoraConfig:
        adapter = self.adapter
        config = dataclasses.replace(adapter.config, slot_ranks=slot_ranks, task_index=0)
        adapter.model.peft_config[adapter.name] = config
        build_parts(adapter.model, config, adapter.name)
        return config

    def take_shape(self, log: list[Any], tensors: dict[str, Tensor]) -> None:
        if log:
            ranks = {str(slots["block"]): slots["ranks"] for slots in log[-1]["slots"]}
            config = self._build({block: ranks.get(block, []) for block in self.adapter.config.slot_ranks})
            config.task_index, config.fingerprint = len(log), log[-1]["fingerprint"]
            state = {key.removeprefix(STATE): value.clone() for key, value in tensors.items() if key.startswith(STATE)}
            config.state_source = StateSource(ContinualState(state, log))

    def tensors(self) -> dict[str, Tensor]:
        """Those that are no parameters."""
        routing = {f"base.{name}": value for name, value in self.adapter.model.named_buffers() if ".router." in name}
        return routing | {STATE + key: value for key, value in self.adapter.state.tensors.items()}
