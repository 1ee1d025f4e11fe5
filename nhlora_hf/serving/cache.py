"""The user's cache of compiled models. It imports no torch, so that a model which is found here starts at once.

An entry is named by all that decides its answers: the adapter's files, the runtimes' versions and the CPU. The
adapter's config pins a base model on the Hub by its commit, and a local one is hashed again at each use. An entry that
is stale, damaged or unreadable counts as missing.
"""

import json
import os
import platform
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from huggingface_hub import constants
from xxhash import xxh3_128

from nhlora_hf import __version__
from nhlora_hf.defaults import CONFIG_NAME, INFERENCE_FILES, STATE_NAME
from nhlora_hf.serving.runtimes import CompiledModel, Route
from nhlora_hf.storage.download import Located

MAX_CACHE_BYTES = 2**31  # past it, the entries that were used longest ago go
LIBRARIES = ("openvino", "onnxruntime", "torch")
CHUNK_BYTES = 2**22


@dataclass
class Compiled:
    """The fastest route for a request, with all that it needs to run."""

    route: Route
    classes: list[str]
    config: dict[str, Any]
    has_rates: bool
    has_gpu: bool  # then the commands do better with torch, unless a backend is named
    graph: bytes = b""  # none if the route is torch's

    def model(self) -> CompiledModel | None:
        return CompiledModel(self.route, self.graph, self.classes, self.config, self.has_rates) if self.graph else None


@dataclass(frozen=True)
class Stored:
    """An adapter's files, as they were when this was made, and where the user said that its backbone is."""

    located: Located
    base_model: str | None
    digest: str

    @classmethod
    def read(cls, located: Located, base_model: str | None) -> Self:
        base = str(Path(base_model).resolve()) if base_model and os.path.exists(base_model) else base_model  # noqa: PTH110
        return cls(located, base, _adapter_digest(located.folder))


class CacheEntry:
    """The place in the cache for one adapter and one request."""

    def __init__(self, stored: Stored, request: Route) -> None:
        facts = [stored.digest, stored.base_model, request, __version__, list(map(_version, LIBRARIES)), _machine()]
        self.key = xxh3_128(json.dumps(facts).encode()).hexdigest()
        self.path = Path(constants.HF_ASSETS_CACHE, "nhlora", "compiled", f"{self.key}.model")

    def read(self) -> Compiled | None:
        try:
            with self.path.open("rb") as file:
                digest, header, graph = file.readline(), file.readline(), file.read()
            if digest != self._digest(header, graph):
                return None
            fields = json.loads(header)
            base, base_digest = fields.pop("base")
            if base and _base_digest(Path(base)) != base_digest:
                return None
        except OSError:
            return None
        with suppress(OSError):  # a cache that can only be read is of use too
            self.path.touch()
        return Compiled(**fields | {"route": Route(*fields["route"]), "graph": graph})

    def write(self, compiled: Compiled, base: Path | None) -> None:
        """Store it whole, or raise an `OSError`. `base` is the backbone's folder, unless it is from the Hub."""
        fields = {key: own for key, own in asdict(compiled).items() if key != "graph"}
        header = json.dumps(fields | {"base": [base and str(base), base and _base_digest(base)]}).encode() + b"\n"
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            partial = Path(scratch, self.path.name)
            with partial.open("wb") as file:
                file.writelines([self._digest(header, compiled.graph), header, compiled.graph])
            partial.replace(self.path)
        self._make_room()

    @contextmanager
    def claimed(self, wait: bool) -> Iterator[bool]:
        """Yields whether this process may write the entry: not if the cache is read-only, or another is at it."""
        from filelock import FileLock

        with ExitStack() as held:
            try:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)  # an adapter may be private
                held.enter_context(FileLock(self.path.with_suffix(".lock"), blocking=wait))
                is_claimed = True
            except OSError:
                is_claimed = False
            yield is_claimed

    def _digest(self, header: bytes, graph: bytes) -> bytes:
        digest = xxh3_128(self.key.encode() + header)
        digest.update(graph)
        return digest.hexdigest().encode() + b"\n"

    def _make_room(self) -> None:
        total = 0
        for path in sorted(self.path.parent.glob("*.model"), key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > MAX_CACHE_BYTES and path != self.path:
                path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)


def _adapter_digest(folder: Path) -> str:
    """Format 1 keeps the scores for `novelty` in its continual state, so there that file counts too."""
    files = [folder / name for name in INFERENCE_FILES]
    with suppress(OSError):
        if not re.search(rb'"novelty_scores":\s*\[', (folder / CONFIG_NAME).read_bytes()):
            files.append(folder / STATE_NAME)
    return _files_digest(files)


def _base_digest(folder: Path) -> str:
    return _files_digest([folder / "config.json", *sorted(folder.glob("*.safetensors"))])


def _files_digest(paths: Iterable[Path]) -> str:
    digest = xxh3_128()
    for path in paths:
        digest.update(os.fsencode(path.name))
        if path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    digest.update(chunk)
    return digest.hexdigest()


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _machine() -> list[str | None]:
    """The nodes of a cluster may share a home folder, and differ in their CPUs and GPUs."""
    cpus = Path("/proc/cpuinfo")
    features = re.search(r"^(flags|Features).*", cpus.read_text(), re.M) if cpus.exists() else None
    return [features[0] if features else platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")]
