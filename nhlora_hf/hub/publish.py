"""Publishing: one commit and one tag for each task. A tag never moves, and a push can always be repeated."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi
from peft.utils import CONFIG_NAME

from nhlora_hf.errors import NHLoraError, first_line, require
from nhlora_hf.hub.card import LOCATION
from nhlora_hf.hub.folder import CARD_NAME, FILES, METHOD_CONFIG_NAME, read_config, read_json, task_folders, task_name

BACKFILL_BRANCH = "earlier-tasks"


def push(source: str | Path, repo: str, *, private: bool = True, token: str | None = None) -> list[str]:
    """Publish an adapter, or each task of a run, that `repo` does not have yet. Returns the new tags."""
    source = Path(source).expanduser()
    folders = [source] if (source / CONFIG_NAME).exists() else task_folders(source)
    require(folders, f"no adapter or run at {source}")
    for folder in folders:
        require(not (folder / METHOD_CONFIG_NAME).exists(), f"{folder} is not NH-LoRA's, so it cannot be published")
        missing = [name for name in FILES if not (folder / name).is_file()]
        require(not missing, f"{folder} lacks {', '.join(missing)}, so it is not a whole adapter")
    try:
        return _Repository(HfApi(token=token), repo, private).publish(folders)
    except NHLoraError:
        raise
    except Exception as error:
        raise NHLoraError(
            f"the upload to {repo} failed ({first_line(error)}). Nothing is lost: `nhlora push` completes it"
        ) from error


class _Repository:
    def __init__(self, api: HfApi, repo: str, private: bool) -> None:
        self.api = api
        self.id = api.create_repo(repo, private=private, exist_ok=True).repo_id
        self.tags = {tag.name for tag in api.list_repo_refs(self.id).tags}

    def publish(self, folders: list[Path]) -> list[str]:
        configs = {folder: read_config(folder) for folder in folders}
        for config in configs.values():
            self._require_same(config.task_index, config.fingerprint)
            self._require_same(config.task_index - 1, config.parent_fingerprint)
        missing = {folder: c.task_index for folder, c in configs.items() if task_name(c.task_index) not in self.tags}
        return [self._commit(folder, task) for folder, task in missing.items()]

    def _require_same(self, task: int, fingerprint: str | None) -> None:
        if (tag := task_name(task)) in self.tags:
            published = read_json(Path(self.api.hf_hub_download(self.id, CONFIG_NAME, revision=tag)))
            require(
                published.get("fingerprint") == fingerprint,
                f"{self.id}@{tag} is another adapter than this one's task {task}, and a published tag never moves; "
                "push to another repository",
            )

    def _commit(self, folder: Path, task: int) -> str:
        tag, branch = task_name(task), None
        if any(name[5:].isdecimal() and int(name[5:]) > task for name in self.tags if name.startswith("task-")):
            branch = BACKFILL_BRANCH  # main stays at the newest task
            self.api.create_branch(self.id, branch=branch, exist_ok=True)
        card = (folder / CARD_NAME).read_text(encoding="utf-8").replace(LOCATION, f'"{self.id}@{tag}"')
        files = [CommitOperationAdd(name, card.encode() if name == CARD_NAME else folder / name) for name in FILES]
        commit = self.api.create_commit(self.id, files, commit_message=f"Task {task}", revision=branch)
        self.api.create_tag(self.id, tag=tag, revision=commit.oid)
        self.tags.add(tag)
        return tag
