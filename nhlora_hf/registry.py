"""Classes by name, to which users can add."""

import re
from typing import TypeVar

from nhlora_hf.errors import require

T = TypeVar("T")


class Registry(dict[str, type[T]]):
    def __init__(self, kind: str, base: type[T], **known: type[T]) -> None:
        super().__init__(known)
        self.kind, self.base = kind, base

    def add(self, name: str, entry: type[T]) -> None:
        is_subclass = isinstance(entry, type) and issubclass(entry, self.base)
        require(is_subclass, f"{entry!r} is not a subclass of {self.base.__name__}")
        require(re.fullmatch(r"[\w-]+", name), f"a {self.kind}'s name takes letters, digits, _ and -, not {name!r}")
        taken = self.get(name, entry)
        # A notebook's cell may run twice.
        again = (taken.__module__, taken.__qualname__) == (entry.__module__, entry.__qualname__)
        require(again, f"the name {name!r} is taken; choose another")
        self[name] = entry
