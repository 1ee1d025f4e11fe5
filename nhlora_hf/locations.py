"""Telling folders from Hub ids, and naming either without giving away a local path."""

import re
from pathlib import Path

from nhlora_hf.errors import require


def require_hub_id(source: str, kind: str) -> None:
    """For what is not on disk. A name that starts in an existing folder is a mistyped path, not a Hub id."""
    looks_remote = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source, re.ASCII) and not Path(source).parent.is_dir()
    require(looks_remote, f"no {kind} at {source}; give an existing folder, or a Hub id such as user/name")


def public_name(source: str) -> str:
    path = Path(source).expanduser()
    return path.resolve().name if path.is_absolute() or path.exists() else source
