"""Saving and pushing from a trainer, and from PEFT's own methods. `registration.py` routes those here.

Left alone, those would pickle the Hub token into `training_args.bin`, name a local base model by its path in the card,
create a public repository, and upload the continual state with whatever else lies in the folder.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from peft.utils import CONFIG_NAME
from transformers import TrainingArguments

from nhlora_hf.data.preprocessing import PROCESSOR_NAME
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.learning.boundaries import keep_processor, kept_processor
from nhlora_hf.learning.nhlora import NHLora
from nhlora_hf.storage.card import model_card
from nhlora_hf.storage.card_update import updated_card
from nhlora_hf.storage.folder import CARD_NAME, read_json, save_model
from nhlora_hf.storage.privacy import require_enough_images
from nhlora_hf.storage.publish import push, require_pushable

BETWEEN_TASKS = "an adapter is whole only between tasks; save it after train() or end_task()"
# Arguments of `push_to_hub` that cannot be followed, each with the values that ask for nothing, and the reason.
UNFOLLOWED: dict[str, tuple[list[Any], str]] = {
    "commit_message": (["End of training", "Model save"], "each task's commit is named after the task"),
    "commit_description": ([], "each task's commit is named after the task"),
    "revision": (["main"], "tasks go to the main branch, each with a tag"),
    "create_pr": ([False], "tasks go to the main branch, each with a tag"),
    "blocking": ([True], "a push returns when its tag exists"),
    "max_shard_size": (["50GB"], "an adapter is never sharded"),
}
CARD_IS_KEPT = "edit the model card on the Hub instead, where later pushes keep your changes"


@dataclass(frozen=True)
class Publisher:
    repo: str
    private: bool
    token: str | None = field(repr=False)

    @classmethod
    def of(cls, args: TrainingArguments) -> Self:
        repo = args.hub_model_id or Path(str(args.output_dir)).expanduser().resolve().name
        return cls(repo, args.hub_private_repo is not False, args.hub_token)

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse, before these tasks are learnt, what is already known to stop their push."""
        on_main_process(lambda: require_pushable(self.repo, private=self.private, token=self.token))
        if not self.private:
            for task in tasks:
                problem = "push_to_hub would publish the features of single images"
                require_enough_images(Counter(task.train.labels), problem)

    def push(self, folder: Path, token: str | None = None, learnable: bool = False, force: bool = False) -> list[str]:
        token = token or self.token
        return on_main_process(
            lambda: push(folder, self.repo, private=self.private, token=token, learnable=learnable, force=force)
        )

    def push_saved(self, folder: Path) -> None:
        """The push that ends training. Its error says where the trained work is."""
        try:
            self.push(folder)
        except NHLoraError as error:
            raise NHLoraError(f"training has finished and is saved in {folder}, but {error}") from error


def write_card(model: Any, output_dir: str) -> None:
    """In place of PEFT's card. `save_pretrained` calls this before it writes anything else."""
    require(not hasattr(model, "open_task"), BETWEEN_TASKS)
    config = model.peft_config.get("default")  # any other adapter goes to a subfolder
    if config is None:
        return
    state, folder = config.state_source.get(), Path(output_dir)
    card = model_card(config, state.log if state else [], None)
    if (folder / CARD_NAME).is_file():
        classes = read_json(folder / CONFIG_NAME).get("classes", []) if (folder / CONFIG_NAME).is_file() else []
        card = updated_card((folder / CARD_NAME).read_text(encoding="utf-8-sig"), classes, card, config.classes)
    (folder / CARD_NAME).write_text(card, encoding="utf-8")


def push_model(
    model: Any,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
    license: str | None = None,
    learnable: bool = False,
    force: bool = False,
    **others: Any,
) -> list[str]:
    """`model.push_to_hub`, as `nhlora push` does it for the active adapter. Returns the new tags."""
    for name, value in others.items():
        neutral, reason = UNFOLLOWED.get(name, ([], CARD_IS_KEPT))
        require(value is None or value in neutral, f"push_to_hub cannot follow {name} for NH-LoRA: {reason}")
    require(not hasattr(model, "open_task"), BETWEEN_TASKS)
    processor = kept_processor(model)
    require(
        processor,
        f"this model has no {PROCESSOR_NAME}, so others could not use it. Load a whole adapter with AutoPeftModel or "
        "Classifier.load, or give the Trainer a processing_class",
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "adapter")
        save_model(NHLora(model), processor, folder)
        is_private = private is not False
        return push(folder, repo_id, private=is_private, token=token, license=license, learnable=learnable, force=force)


def postpone_repository(trainer: Any, token: str | None = None, private: bool | None = None) -> None:
    """`Trainer` would create a public repository as it is built. The first push creates a private one instead."""


def save_from_trainer(trainer: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
    """The adapter alone, without the pickled arguments."""
    if not trainer.args.should_save:
        return
    model = trainer.model
    if trainer.processing_class is not None and NHLora(model).config.preprocessing is None:
        keep_processor(model, trainer.processing_class)
    model.save_pretrained(output_dir or trainer.args.output_dir, state_dict=state_dict)


def push_from_trainer(
    trainer: Any,
    commit_message: str | None = None,
    blocking: bool = True,
    token: str | None = None,
    revision: str | None = None,
    private: bool | None = None,
    **options: Any,
) -> list[str]:
    """`trainer.push_to_hub`. It saves to `output_dir` first, so that a push that fails loses nothing."""
    args = trainer.args
    require(not hasattr(trainer.model, "open_task"), BETWEEN_TASKS)
    trainer.save_model(args.output_dir, _internal_call=True)
    options |= {"commit_message": commit_message, "blocking": blocking, "revision": revision or args.hub_revision}
    options |= {"token": token or args.hub_token, "private": args.hub_private_repo if private is None else private}
    return on_main_process(lambda: push_model(trainer.model, Publisher.of(args).repo, **options))
