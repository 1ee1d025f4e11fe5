"""`push`: an adapter, a run or an export goes to the Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HFValidationError
from peft.utils import CONFIG_NAME

from nhlora_hf.errors import NHLoraError, as_user_error, matches, require, shortlist
from nhlora_hf.handler import CLASSES_NAME, EXPORT_FILES, MANIFEST_NAME, MODEL_NAME, read_export, read_manifest
from nhlora_hf.locations import hub_failure
from nhlora_hf.storage.card import front_matter
from nhlora_hf.storage.card_update import with_license
from nhlora_hf.storage.download import task_folders
from nhlora_hf.storage.folder import CARD_NAME, FILES, METHOD_CONFIG_NAME, read_config
from nhlora_hf.storage.privacy import ImageCounts, require_no_small_change, require_no_small_class
from nhlora_hf.storage.publish_tasks import LocalTask, TaskPublisher
from nhlora_hf.storage.repository import Commit, read_commit, with_retries

logger = logging.getLogger(__name__)

CARD = front_matter({"pipeline_tag": "image-classification", "tags": ["nhlora", "onnx"]}) + (
    "\n# NH-LoRA classifier, exported to ONNX\n\n"
    f"`{MODEL_NAME}` holds the backbone, the adapter and the head. `{CLASSES_NAME}` names its outputs.\n"
)


def publish_export(api: HfApi, folder: Path, repo: str, private: bool, license: str | None, force: bool) -> None:
    """Replace the repository's export with this one. The arguments are those of `push`."""
    with as_user_error(f"{folder} is not a whole export", OSError, ValueError, advice="export it again"):
        counts = _counts(read_manifest(folder))
        classes = read_export(folder)[1]
    if not private and not force:
        require(
            counts and len(counts["classes"]) == len(classes),
            f"{folder} does not record how many images each class has, so a public push could reveal the features of "
            "single images. Export the whole adapter again, or publish it anyway with `nhlora push --force`",
        )
        assert counts is not None
        require_no_small_class(classes, counts)
    files: dict[str, Path | bytes | None] = {
        name: folder / name if (folder / name).is_file() else None for name in EXPORT_FILES
    }

    def commit() -> None:
        main = read_commit(api, api.create_repo(repo, private=private, exist_ok=True).repo_id)
        main.require_visibility(private)
        if CONFIG_NAME in main.files or not {MODEL_NAME, CLASSES_NAME} <= set(main.files):
            main.require_no_model()
        elif not force:
            _require_replaceable(main, classes, counts, private)
        card = with_license(main.card() or CARD, license)
        main.followed_by(files | {CARD_NAME: card.encode()}, "Export")

    with_retries(commit)
    if stray := sorted(path.name for path in folder.glob("[!.]*") if path.name not in files):
        logger.warning("not uploaded, as they are no part of an export: %s", shortlist(stray))


def _require_replaceable(main: Commit, classes: list[str], counts: ImageCounts | None, private: bool) -> None:
    published = _counts(main.json(MANIFEST_NAME))
    if counts and published:
        require(
            counts["tasks"].keys() & published["tasks"].keys(),
            f"{main.repo} holds the export of an unrelated adapter, which its users would lose; push to another "
            "repository, or replace it with --force",
        )
    if counts and not private:
        require_no_small_change(classes, counts, published, f"the export in {main.repo}")


def _counts(manifest: dict[str, Any]) -> ImageCounts | None:
    counts = manifest.get("image_counts")
    return counts if matches(counts, ImageCounts) else None


def push(
    source: str | Path,
    repo: str,
    *,
    private: bool = True,
    token: str | None = None,
    license: str | None = None,
    learnable: bool = False,
    force: bool = False,
) -> list[str]:
    """Publish an adapter, each task of a run that `repo` does not have yet, or an export. Returns the new tags.

    What the user has changed in the repository's card is kept. A repository that holds another model is refused.

    Args:
        source: An adapter's folder, a run folder or an exported folder.
        repo: The repository, `user/name`. It is created if need be.
        private: Whether the repository is private. If it exists and is otherwise, the push is refused.
        token: The Hub token; by default, the one from `hf auth login`.
        license: The Hub's id of a licence to put in the card, such as `apache-2.0`. By default the card's stays,
            and a first card takes the base model's.
        learnable: Include the continual state in a public push, so that others can learn on from the adapter. A
            private push always includes it.
        force: Publish a class, or a change to a class, of fewer than five images in a public repository; or
            replace the export of an unrelated adapter.
    """
    source, api = Path(source).expanduser(), HfApi(token=token)
    if is_export(source):
        require(not learnable, "an export cannot learn; leave out --learnable, or push its adapter")
        with _explaining(repo):
            publish_export(api, source, repo, private, license, force)
        return []
    tasks = _read_tasks(source)
    with _explaining(repo):
        return TaskPublisher(api, repo, private, license, learnable, force).publish(tasks)


def is_export(folder: Path) -> bool:
    return (folder / MODEL_NAME).is_file() and not (folder / CONFIG_NAME).exists()


def require_pushable(repo: str, *, private: bool = True, token: str | None = None) -> None:
    """Refuse, before any training, a repository that `push` would refuse for any adapter.

    Args:
        repo: The repository. If it does not exist yet, or the Hub does not answer, nothing is refused.
        private: As for `push`.
        token: As for `push`.
    """
    require(
        not constants.HF_HUB_OFFLINE, "push_to_hub needs the Hub, and HF_HUB_OFFLINE is set; push afterwards instead"
    )
    api = HfApi(token=token)
    try:
        main = read_commit(api, repo if "/" in repo else api.get_full_repo_name(repo))
        peft_type = main.json(CONFIG_NAME).get("peft_type")
    except HFValidationError as error:
        raise NHLoraError(f"{repo!r} is no name for a repository; give one such as user/name") from error
    except Exception:  # `push` makes the same checks, so a Hub that is down need not stop training
        return
    main.require_visibility(private)
    if peft_type != "NHLORA":
        main.require_no_model()


def _read_tasks(source: Path) -> list[LocalTask]:
    folders = [source] if (source / CONFIG_NAME).exists() else task_folders(source)
    require(folders, f"no adapter, run or export at {source}")
    for folder in folders:
        require(not (folder / METHOD_CONFIG_NAME).exists(), f"{folder} is not NH-LoRA's, so it cannot be published")
        missing = [name for name in FILES if not (folder / name).is_file()]
        require(not missing, f"{folder} lacks {', '.join(missing)}, so it is not a whole adapter")
    return [LocalTask(folder, read_config(folder)) for folder in folders]


@contextmanager
def _explaining(repo: str) -> Iterator[None]:
    try:
        yield
    except NHLoraError:
        raise
    except Exception as error:
        failure = hub_failure(error, "try again")
        raise NHLoraError(
            f"the upload to {repo} failed: {failure}. Nothing is lost: `nhlora push` completes it"
        ) from error
