"""Names come from users and strangers. These keep them text."""

import os
import re


def printable(value: object) -> str:
    """For terminals and plots: control characters are shown as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def as_text(value: object) -> str:
    """For Markdown: no markup, HTML, table cell or link can begin in a character reference."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", str(value))


def expand_home(path: str | os.PathLike[str]) -> str:
    """Replace a leading `~`. `Path` would drop the `./` that marks no Hub id, and fail on a name like `~draft.png`."""
    return os.path.expanduser(path)  # noqa: PTH111


def counted(count: int, one: str, many: str, form: str = "") -> str:
    """As in `1 class` or `12 photos`. `form` is the number's format."""
    return f"{count:{form}} {one if count == 1 else many}"
