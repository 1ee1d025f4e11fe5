"""How a round runs: its arguments, preprocessing, image size, precision and held-back images."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from nhlora_hf.backbones.precision import chosen_precision
from nhlora_hf.classifier.image_size import choose_image_size, with_size
from nhlora_hf.classifier.resuming import begun_with
from nhlora_hf.classifier.round_check import MAX_PER_CLASS
from nhlora_hf.data.decoding import round_decoding
from nhlora_hf.data.examples import Examples
from nhlora_hf.data.hold_out import held_groups, split_off
from nhlora_hf.data.streams import Task
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import require
from nhlora_hf.storage.delivery import work_folder
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.tuner.adapter import Adapter


def round_arguments(output_dir: Path, training: dict[str, Any]) -> ContinualArguments:
    """The trainer's arguments, with the hidden folder as their `output_dir`.

    Args:
        output_dir: Where the adapter is to go.
        training: Keyword arguments for `ContinualArguments`.
    """
    args = ContinualArguments(str(work_folder(output_dir, "learning")), **training)
    require(args.hub_model_id or not args.push_to_hub, "push_to_hub needs hub_model_id, the repository to push to")
    require(args.push_to_hub or not args.hub_model_id, "hub_model_id is used only by push_to_hub; set that to true")
    return args


def round_processor(
    processor: Any, parts: list[Examples], bit_depth: int | None, first_round: bool, args: ContinualArguments
) -> Any:
    """The preprocessing to learn with. A first round settles how deep images and large JPEGs are read, for good.

    Args:
        processor: The preprocessing so far.
        parts: The round's images.
        bit_depth: The one that the user chose, if any.
        first_round: Whether nothing was learnt before.
        args: A run that they resume keeps what it began with.
    """
    begun = begun_with(args)
    return round_decoding(processor, parts, bit_depth, first_round, begun["preprocessing"] if begun else None)


def round_size(adapter: Adapter, processor: Any, task: Task, args: ContinualArguments) -> Any:
    """The preprocessing of a first round whose image size was left open. A run that is resumed keeps its size."""
    if begun := begun_with(args):
        return with_size(processor, begun["preprocessing"]["size"]["height"])
    if args.effort == "head":
        return processor
    with adapter.eval_no_grad():
        return with_size(processor, choose_image_size(adapter, processor, task.train))


def round_precision(adapter: Adapter, asked: str | None, args: ContinualArguments) -> str:
    """The precision to learn in: the user's, else that of the round which is resumed, else the adapter's default.

    Args:
        adapter: Before the round.
        asked: The one that the user chose, if any.
        args: From `round_arguments`. Their `bf16` and `fp16` are a choice too.
    """
    if asked in (None, "auto") and (begun := begun_with(args)):
        asked = begun.get("precision", "float32")
    elif asked is None:
        asked = "float32" if args.bf16 or args.fp16 else adapter.config.default_precision
    choose = partial(chosen_precision, str(asked), args.device, adapter.backbone.width)
    return on_main_process(choose)


def hold_back_split(
    examples: Examples, fraction: float, seed: int, min_train_images: int, seen: Collection[bytes] = ()
) -> tuple[Examples, Examples]:
    """Into kept and held. No image that was `seen` is held, and fewer if the rest would be too few to train on."""
    needed = min_train_images if len(examples) >= min_train_images else 0
    groups = held_groups(examples, fraction, seed, MAX_PER_CLASS)
    if seen:
        digests = examples.digests()
        groups = [[group for group in own if not any(digests[index] in seen for index in group)] for own in groups]
    splits = (split_off(examples, [own[:limit] for own in groups]) for limit in range(MAX_PER_CLASS, -1, -1))
    return next((kept, held) for kept, held in splits if len(kept) >= needed)
