"""Where an adapter's ancestor may be: in a run, beside its descendants, in the Hub's cache, or under a tag."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from peft.utils import CONFIG_NAME

from nhlora_hf.defaults import STATE_NAME
from nhlora_hf.errors import NHLoraError
from nhlora_hf.storage.download import task_folders
from nhlora_hf.storage.folder import read_json, task_name


def find_ancestor(wanted: Mapping[str, int], locations: Sequence[str]) -> str | None:
    """A location for `fetch_adapter`, or None. Only configs are read.

    Args:
        wanted: The fingerprints that will do, each with its task's number.
        locations: Those of related adapters, as folders or Hub ids.
    """
    folders = [Path(location) for location in locations if Path(location).exists()]
    for folder in _candidates(folders):
        with suppress(NHLoraError, OSError):  # what lies about need not be ours, or readable
            if (folder / STATE_NAME).is_file() and _fingerprint(folder / CONFIG_NAME) in wanted:
                return str(folder)
    for repo in dict.fromkeys(location.partition("@")[0] for location in locations if not Path(location).exists()):
        for fingerprint, task in wanted.items():
            with suppress(Exception):  # no such tag, or no Hub: the user is then asked
                if _fingerprint(Path(hf_hub_download(repo, CONFIG_NAME, revision=task_name(task)))) == fingerprint:
                    return f"{repo}@{task_name(task)}"
    return None


def _candidates(folders: list[Path]) -> Iterator[Path]:
    for folder in folders:
        yield from task_folders(folder)
    for folder in folders:
        above = folder.resolve().parent
        yield from sorted(above.glob("[!.]*/"))
        yield from sorted(above.glob("[!.]*/task-*/"))
    yield from sorted(Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*/"))


def _fingerprint(config: Path) -> str:
    return str(read_json(config).get("fingerprint"))
