"""`push`: an adapter, a run or an export goes to the Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import HFValidationError
from peft.utils import CONFIG_NAME

from nhlora_hf.errors import NHLoraError, require
from nhlora_hf.handler import MODEL_NAME
from nhlora_hf.locations import hub_failure
from nhlora_hf.storage.adapter_format import read_config
from nhlora_hf.storage.download import task_folders
from nhlora_hf.storage.folder import FILES, METHOD_CONFIG_NAME
from nhlora_hf.storage.publish_export import publish_export
from nhlora_hf.storage.publish_tasks import LocalTask, TaskPublisher
from nhlora_hf.storage.repository import read_commit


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
