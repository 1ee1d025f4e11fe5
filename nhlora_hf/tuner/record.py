"""What learning writes into `adapter_config.json`: the adapter's shape and identity, from which loaders rebuild it.

PEFT builds an adapter from its config alone, and hands the folder to nothing but the config. So the record travels
with the settings, as AdaLoRA's `rank_pattern` does, and is the only place from which the state file can be reached.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from peft import LoraConfig, PeftConfig
from peft.utils import CONFIG_NAME
from torch import Tensor

from nhlora_hf.defaults import PROCESSOR_NAME
from nhlora_hf.errors import NHLoraError, check_range, check_type, check_types, require
from nhlora_hf.heads.novelty import SHARES
from nhlora_hf.locations import locate_base, staleness
from nhlora_hf.tuner.state import ContinualState, StateSource

FORMAT_VERSION = 3
MAX_QUERY_SLOTS = 15  # the index of images has a bit for each
MAX_PROCESSOR_BYTES = 2**24
# What to do in place of an argument of `LoraConfig`.
INSTEAD_OF_LORA = {
    "lora_alpha": "NH-LoRA scales each update by a learnt gate, and `learning_rate` sets how fast it grows",
    "lora_dropout": "NH-LoRA uses no dropout, and augments the images instead",
    "modules_to_save": "NH-LoRA brings its own classifier, and always saves it",
    "bias": "the backbone's biases stay frozen",
    "rank_pattern": "NH-LoRA chooses each block's ranks, from `r`, `r_min` and `r_max`",
    "exclude_modules": "choose layers with `target_modules` and blocks with `layers_to_transform`",
    "layers_pattern": "`layers_to_transform` needs no pattern",
}


def fingerprint(task_index: int, classes: list[str], tensors: dict[str, Tensor], rows: Sequence[int] = ()) -> str:
    digest = hashlib.sha256(json.dumps([task_index, classes, *rows]).encode())
    for key, tensor in sorted(tensors.items()):
        require(tensor.isfinite().all(), f"{key} is not finite, so nothing was saved; lower learning_rate")
        digest.update(tensor.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def require_own_weights(config: "AdapterRecord", tensors: dict[str, Tensor]) -> None:
    """Weights of the right shape may still be another adapter's, and would answer under the wrong names."""
    found = fingerprint(config.task_index, config.classes, tensors, config.row_classes)
    require(
        config.fingerprint in (None, found) or _were_rounded(tensors),
        "these weights do not belong to this adapter's config and classes. Load a whole copy under an adapter name "
        "that is not in use; to rename a class, use `nhlora edit`",
    )


def _were_rounded(tensors: dict[str, Tensor]) -> bool:
    """A cast to half precision leaves no hash to compare."""
    return any(
        all(torch.equal(tensor.to(kind).to(tensor.dtype), tensor) for tensor in tensors.values())
        for kind in (torch.bfloat16, torch.float16)
    )


@dataclass(kw_only=True)
class AdapterRecord(PeftConfig):
    """docs/file-format.md explains each key."""

    format_version: int = FORMAT_VERSION
    slot_ranks: dict[str, list[int]] = field(default_factory=dict)
    query_slots: int = 0
    multi_label: bool = False
    normal_class: str | None = None
    classes: list[str] = field(default_factory=list)
    class_ids: list[int] = field(default_factory=list)
    row_classes: list[int] = field(default_factory=list)
    next_class_id: int = 0
    task_index: int = 0
    base_fingerprint: str | None = None
    base_signature: dict[str, str] = field(default_factory=dict)
    parent_fingerprint: str | None = None
    fingerprint: str | None = None
    keeps_distances: bool = False
    default_precision: Literal["auto", "float32"] = "auto"  # of `learn`
    novelty_scores: list[float] | None = None  # as it was saved: read `current_novelty_scores`

    def __new__(cls, *args: Any, **options: Any) -> Self:
        """Someone who comes from LoRA gets advice, and not a bare `TypeError`."""
        foreign = {item.name for item in fields(LoraConfig)} - {item.name for item in fields(cls)}
        advice = [
            f"{key} ({INSTEAD_OF_LORA.get(key, 'NH-LoRA has nothing like it')})" for key in options if key in foreign
        ]
        require(not advice, f"NHLoraConfig does not take LoraConfig's arguments; leave out {'; '.join(advice)}")
        config = super().__new__(cls)
        if "format_version" in options:  # only a stored config names it
            vars(config)["_stored_keys"] = set(options)
        return config

    def __post_init__(self) -> None:
        require(
            self.task_type is None, "NH-LoRA always classifies images, and PEFT has no such task; leave out task_type"
        )
        check_types(self, ["format_version"])
        require(
            self.format_version <= FORMAT_VERSION,
            f"this adapter has format {self.format_version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade nhlora-hf",
        )
        inherited = {item.name for item in fields(PeftConfig)}
        check_types(self, [item.name for item in fields(self) if item.name not in inherited])
        require(self.task_type is None, "leave task_type unset: NH-LoRA brings its own head")
        super().__post_init__()
        check_range(self, "task_index", 0)
        check_range(self, "query_slots", 0, MAX_QUERY_SLOTS)
        require(
            not self.row_classes or set(self.row_classes) == set(range(len(self.classes))),
            "row_classes must give each class at least one row of the head",
        )
        require(
            len(self.classes) == len(set(self.classes)) == len(set(self.class_ids)) == len(self.class_ids),
            "the adapter's classes must be distinct, with one id each",
        )
        require(
            not self.task_index
            or self.normal_class is None
            or (self.normal_class in self.classes and not self.multi_label),
            "normal_class must be one of the classes of a single-label adapter",
        )
        scores = self.novelty_scores or []
        require(
            len(scores) in (0, len(SHARES)) and all(low < high for low, high in pairwise(scores)),
            f"novelty_scores must be {len(SHARES)} rising numbers; copy or download the adapter again",
        )
        if isinstance(base := self.base_model_name_or_path, str):  # here, as `AutoPeftModel` calls nothing else of ours
            self.base_model_name_or_path: str | None = locate_base(base, self.base_fingerprint)
        self.state_source = StateSource(ContinualState())
        self.preprocessing: bytes | None = None  # the contents of preprocessor_config.json, to be saved again

    @property
    def row_names(self) -> list[str]:
        """The class of each row of the head. A merged class has several."""
        return [self.classes[index] for index in self.row_classes] or list(self.classes)

    def name_rows(self, names: list[str]) -> None:
        position = {name: index for index, name in enumerate(self.classes)}
        self.row_classes = [] if names == self.classes else [position[name] for name in names]

    def current_novelty_scores(self) -> list[float]:
        """What `heads/novelty.py` needs. Format 1 did not save them, so there they come from the continual state."""
        if self.novelty_scores is None or not self.state_source.is_stored:
            try:
                state = self.state_source.get()
            except NHLoraError:  # prediction goes on without them, and does not ask the Hub again
                state, self.novelty_scores = None, []
            if state and state.log and state.log[-1]["fingerprint"] == self.fingerprint:
                return state.novelty_scores
        return self.novelty_scores or []

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        path = Path(save_directory, CONFIG_NAME)
        stored = json.loads(path.read_bytes())
        del stored["task_type"]  # the Hub warns of a null one
        stored["novelty_scores"] = self.current_novelty_scores() or None
        path.write_bytes(json.dumps(stored, indent=2).encode())
        if self.preprocessing is not None:
            Path(save_directory, PROCESSOR_NAME).write_bytes(self.preprocessing)
        if self.task_index and (state := self.state_source.get()) is not None and state.log:
            state.save(Path(save_directory))

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        raise NHLoraError("an NH-LoRA config is no adapter without its weights; call push_to_hub on the model")

    @classmethod
    def from_fields(cls, stored: dict[str, Any], folder: Path) -> Self:
        """From the contents of `folder`'s adapter_config.json."""
        known = {item.name for item in fields(cls)}
        config = cls(**{key: value for key, value in stored.items() if key in known})
        for name in ("base_model_name_or_path", "revision"):
            check_type(name, getattr(config, name), str | None)
        config.state_source = StateSource.stored(str(folder), None, {})
        config.preprocessing = _read_preprocessing(folder / PROCESSOR_NAME)
        return config

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str, subfolder: str | None = None, **kwargs: Any) -> Self:
        config = super().from_pretrained(pretrained_model_name_or_path, subfolder, **kwargs)
        if config.task_index:
            location = str(pretrained_model_name_or_path)
            hub_options = {key: kwargs.get(key) for key in ("revision", "cache_dir", "token")}
            offline = {"local_files_only": True} if kwargs.get("local_files_only") else {}
            config.state_source = StateSource.stored(location, subfolder, hub_options | offline)
            config.state_source.stale = None if offline else staleness(location, **hub_options)
            config.preprocessing = _fetch_preprocessing(location, subfolder, hub_options | offline)
        return config


def _fetch_preprocessing(location: str, subfolder: str | None, hub_options: dict[str, Any]) -> bytes | None:
    if Path(location).is_dir():
        return _read_preprocessing(Path(location, subfolder or "", PROCESSOR_NAME))
    try:
        return _read_preprocessing(Path(hf_hub_download(location, PROCESSOR_NAME, subfolder=subfolder, **hub_options)))
    except EntryNotFoundError:
        return None


def _read_preprocessing(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    require(path.stat().st_size <= MAX_PROCESSOR_BYTES, f"{path} is over the limit of {MAX_PROCESSOR_BYTES} bytes")
    return path.read_bytes()
