"""Names come from users and strangers. These keep them text."""

import re


def printable(value: object) -> str:
    """For terminals and plots: control characters are shown as escapes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def as_text(value: object) -> str:
    """For Markdown: no markup, HTML, table cell or link can begin in a character reference."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", str(value))
