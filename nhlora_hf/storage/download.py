"""From a folder, `user/repo` or `user/repo@task-003` to an adapter folder on this machine."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub  # its client is slow to import, and loads only when it is used

from nhlora_hf.defaults import CONFIG_NAME, INFERENCE_FILES
from nhlora_hf.distributed import as_on_main_host, on_main_process, world_size
from nhlora_hf.errors import NHLoraError
from nhlora_hf.handler import CLASSES_NAME, MANIFEST_NAME, MODEL_NAME
from nhlora_hf.locations import hub_failure, is_pinned, require_hub_id, stale_notice


class Located(NamedTuple):
    folder: Path
    repo: str | None = None  # if the folder is a snapshot of one, which is named after its commit
    stale: str | None = None  # which cached version this is and why, if the Hub may have a newer one

    @property
    def location(self) -> str:
        """Leads to this very version again."""
        return f"{self.repo}@{self.folder.name}" if self.repo else str(self.folder)


def task_folders(run: Path) -> list[Path]:
    numbered = [folder for folder in run.glob("task-*") if folder.name.removeprefix("task-").isdecimal()]
    return sorted(numbered, key=lambda folder: int(folder.name.removeprefix("task-")))


def for_every_host(location: str) -> str:
    """Under `accelerate launch`, an adapter folder needs to be on the first host alone. Call it in every process."""
    if world_size() == 1 or not on_main_process(Path(location).expanduser().exists):
        return location
    return str(as_on_main_host(on_main_process(lambda: locate_adapter(location).folder)))


def locate_adapter(location: str | Path, exports: bool = False) -> Located:
    """A run folder stands for its last task. The state, the largest file, is fetched only when learning needs it.

    Args:
        location: A folder, `user/repo` or `user/repo@revision`.
        exports: Also take a repository that holds an export. Its `handler.py` is never downloaded.
    """
    folder = Path(location).expanduser()
    if folder.exists():
        if not (folder / CONFIG_NAME).exists():
            folder = (task_folders(folder) or [folder])[-1]
        return Located(folder)
    repo, _, revision = str(location).partition("@")
    require_hub_id(repo, "adapter")
    try:
        folder, stale = _snapshot(repo, revision or None)
        if exports and not (folder / CONFIG_NAME).exists():
            files = [MODEL_NAME, CLASSES_NAME, MANIFEST_NAME]
            huggingface_hub.snapshot_download(repo, revision=folder.name, allow_patterns=files)
    except Exception as error:
        failure = hub_failure(error, "check the name, and log in with `hf auth login` if it is private")
        raise NHLoraError(f"{location} is no folder, and could not be fetched from the Hub: {failure}") from error
    return Located(folder, repo, stale)


def _snapshot(repo: str, revision: str | None) -> tuple[Path, str | None]:
    from huggingface_hub import HfApi, constants, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError

    def download(revision: str | None, cached: bool = False) -> Path:
        files = list(INFERENCE_FILES)
        return Path(snapshot_download(repo, revision=revision, allow_patterns=files, local_files_only=cached))

    if is_pinned(revision) or constants.HF_HUB_OFFLINE:
        return download(revision), None
    # `snapshot_download` falls back on the cache without saying so, so the Hub is asked first.
    try:
        newest = HfApi().model_info(repo, revision=revision).sha
    except RevisionNotFoundError:
        raise
    except Exception as error:
        with suppress(EntryNotFoundError):
            folder = download(revision, cached=True)
            return folder, stale_notice(repo, folder, error)
        raise
    folder = download(revision)  # by name, so that the cache learns which commit the branch is at
    return folder if folder.name == newest else download(newest), None
