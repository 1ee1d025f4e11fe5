"""Telling folders from Hub ids, naming either without giving away a local path, and explaining the Hub's refusals."""

import hashlib
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub  # its client is slow to import, and loads only when it is used
from huggingface_hub import constants

from nhlora_hf.errors import first_line, require
from nhlora_hf.text import printable

logger = logging.getLogger(__name__)
FILE_SUFFIXES = (".zip", ".tar", ".gz", ".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".jpg", ".png")
REFUSALS = {
    401: "the Hub answered 401: the token is missing or invalid, or the name is wrong; check the name, and log in with "
    "`hf auth login`",
    403: "the Hub answered 403: this token has no permission; ask for access on the repository's page, or log in with "
    "`hf auth login` and a token that may read it (to push: write to it)",
    429: "the Hub answered 429: too many requests; wait a few minutes and try again, or log in with `hf auth login` "
    "for a higher limit",
}


def _disable_telemetry() -> None:
    """Switch off the usage reports of the Hub's client and of `datasets`, unless the user has set their variables."""
    if "HF_HUB_DISABLE_TELEMETRY" not in os.environ:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        constants.HF_HUB_DISABLE_TELEMETRY = True
    if "HF_UPDATE_DOWNLOAD_COUNTS" not in os.environ:
        os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
        if config := sys.modules.get("datasets.config"):  # it reads the variable only when it is imported
            vars(config)["HF_UPDATE_DOWNLOAD_COUNTS"] = False


_disable_telemetry()  # every module that calls the Hub imports this one first


def is_hub_id(source: str) -> bool:
    """Whether a name has the form `user/name`."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source, re.ASCII))


def require_hub_id(source: str, kind: str, advice: str = "give an existing folder") -> None:
    """For what is not on disk. A name that ends like a file's is a mistyped path, and is not sent to the Hub.

    Args:
        source: What the user gave.
        kind: What it should be, for the message.
        advice: The way out, other than a Hub id.
    """
    looks_remote = is_hub_id(source) and Path(source).suffix.lower() not in FILE_SUFFIXES
    require(looks_remote, f"no {kind} at {source}; {advice}, or a Hub id such as user/name")


def is_pinned(revision: str | None) -> bool:
    """Whether a revision always means the same files: a commit, or a task's tag, which `push` never moves."""
    return bool(re.fullmatch(r"[0-9a-f]{40}|task-\d+", revision or ""))


def staleness(repo: str, revision: str | None = None, cache_dir: str | None = None, token: Any = None) -> str | None:
    """For an adapter that PEFT has just fetched: the `stale_notice`, if it may have come from the cache. It is logged.

    Args:
        repo: A Hub id, or a folder, which is never stale.
        revision: As it was given to the Hub's client.
        cache_dir: Likewise.
        token: Likewise.
    """
    if Path(repo).expanduser().exists() or is_pinned(revision) or constants.HF_HUB_OFFLINE:
        return None
    try:
        huggingface_hub.HfApi(token=token).model_info(repo, revision=revision)
    except Exception as error:
        cached = huggingface_hub.try_to_load_from_cache(repo, "adapter_config.json", cache_dir, revision)
        if isinstance(cached, str):
            notice = stale_notice(repo, Path(cached).parent, error)
            logger.warning("%s", notice)
            return notice
    return None


def stale_notice(repo: str, snapshot: Path, error: BaseException) -> str:
    """Says which cached version stands in for a repository's newest, and why.

    Args:
        repo: The repository.
        snapshot: The version's folder in the cache, which is named after its commit.
        error: What the Hub's client raised.
    """
    failure = hub_failure(error, "try again when the Hub can be reached")
    return f"the cached {repo}@{snapshot.name} is used, and may not be the newest version: {failure}"


def public_name(source: str) -> str:
    """A Hub id as it is; of a path, even one from another machine, only the last part."""
    path = Path(source).expanduser()
    if source and (path.is_absolute() or path.exists()):
        return path.resolve().name
    return source if is_hub_id(source) else PureWindowsPath(source).name


def hub_failure(error: BaseException, advice: str) -> str:
    """The cause of a failed call to the Hub and the way out, as the end of a one-line message.

    Args:
        error: What the call raised. transformers and datasets wrap the Hub's answer, so its causes are searched too.
        advice: The way out, unless the Hub is switched off or answered 401, 403 or 429.
    """
    from huggingface_hub.errors import HfHubHTTPError

    if constants.HF_HUB_OFFLINE:
        return "this needs the Hub, and HF_HUB_OFFLINE is set; run it once online"
    cause = next((cause for cause in causes(error) if isinstance(cause, HfHubHTTPError)), None)
    if cause is None:
        return f"{first_line(error)}; {advice}"
    status, said = cause.response.status_code, " ".join((cause.server_message or cause.response.reason_phrase).split())
    return REFUSALS.get(status) or f"the Hub answered {status} ({printable(said):.300}); {advice}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then the one that it was raised from, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def remember_base(source: str, fingerprint: str | None) -> str:
    """The `public_name` to store for a base model. Where a local one is, is noted on this machine alone."""
    name, folder = public_name(source), Path(source).expanduser()
    if source and folder.is_dir():
        path = os.fsencode(folder.resolve())
        notes = _base_notes(name, fingerprint)
        try:
            notes.mkdir(parents=True, exist_ok=True)
            if not (note := notes / _digest(path)).is_file() or note.read_bytes() != path:
                note.write_bytes(path)
        except OSError as error:
            logger.warning("cannot note where %s is (%s), so loading may need --base_model", name, error)
    return name


def locate_base(name: str, fingerprint: str | None, adapter: Path | None = None) -> str:
    """The folder of a base model that `remember_base` named. Any other name, and one that is not found, stays as it is.

    Args:
        name: The base model as the adapter names it.
        fingerprint: Its fingerprint.
        adapter: The adapter's folder. The base is also looked for beside it, and beside each folder above it.
    """
    if not name or PureWindowsPath(name).name != name:
        return name
    notes = sorted(_base_notes(name, fingerprint).glob("*"), key=lambda note: -note.stat().st_mtime)
    places = [*(Path(os.fsdecode(note.read_bytes())) for note in notes), Path(name)]
    places += [parent / name for parent in adapter.resolve().parents] if adapter else []
    # Unlike Path.is_file, this takes a name that is too long for a file as one that is not there.
    return next((str(place) for place in places if os.path.isfile(place / "config.json")), name)  # noqa: PTH113


def _base_notes(name: str, fingerprint: str | None) -> Path:
    """Holds a file for each copy of the base that has been used here."""
    return Path(constants.HF_ASSETS_CACHE, "nhlora", "bases", _digest(ascii((name, fingerprint)).encode()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
