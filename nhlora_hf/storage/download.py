"""From a folder, `user/repo` or `user/repo@task-003` to an adapter folder on this machine."""

from pathlib import Path

from huggingface_hub import snapshot_download
from peft.utils import CONFIG_NAME

from nhlora_hf.errors import NHLoraError
from nhlora_hf.locations import hub_failure, require_hub_id
from nhlora_hf.storage.folder import INFERENCE_FILES, task_folders
from nhlora_hf.tuner.state import StateSource


def fetch_adapter(location: str | Path) -> tuple[Path, StateSource]:
    """A run folder stands for its last task. The state, the largest file, is fetched only when learning needs it.

    Args:
        location: A folder, `user/repo` or `user/repo@revision`.
    """
    folder = Path(location).expanduser()
    if folder.exists():
        if not (folder / CONFIG_NAME).exists():
            folder = (task_folders(folder) or [folder])[-1]
        return folder, StateSource.stored(str(folder), None, {})
    repo, _, revision = str(location).partition("@")
    require_hub_id(repo, "adapter")
    try:
        folder = Path(snapshot_download(repo, revision=revision or None, allow_patterns=list(INFERENCE_FILES)))
    except Exception as error:
        failure = hub_failure(error, "check the name, and log in with `hf auth login` if it is private")
        raise NHLoraError(f"{location} is no folder, and could not be fetched from the Hub: {failure}") from error
    return folder, StateSource.stored(repo, None, {"revision": folder.name})  # a snapshot is named after its commit
