"""From a Hub id, a folder of Parquet files or a folder of images to `datasets` splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from nhlora_hf.data.examples import Examples
from nhlora_hf.data.folders import SPLITS, files_under, read_class_folders, read_unlabeled, split_folders
from nhlora_hf.data.images import Source
from nhlora_hf.errors import NHLoraError, first_line, require, require_known
from nhlora_hf.locations import require_hub_id


class _Splits(Mapping[str, datasets.Dataset]):
    """Reads a split when it is first used."""

    def __init__(self, readers: dict[str, Callable[[], datasets.Dataset]]) -> None:
        self._readers = {name: cache(reader) for name, reader in readers.items()}

    def __getitem__(self, name: str) -> datasets.Dataset:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def load_splits(
    source: str | Path, skip_unreadable: bool = False, unlabeled: bool = False
) -> Mapping[str, datasets.Dataset]:
    root = Path(source).expanduser()
    if not root.exists():
        require_hub_id(str(source), "data")
        try:
            return datasets.load_dataset(str(source))
        except Exception as error:
            raise NHLoraError(
                f"{source} is no folder, and could not be loaded from the Hub ({first_line(error)}); check the name, "
                "or give a local folder"
            ) from error
    require(root.is_dir(), f"{root} is a file; give the folder that holds the class folders or Parquet files")
    tables = defaultdict(list)
    for path in files_under(root):
        if path.suffix.lower() == ".parquet":
            words = re.split("[^a-z]+", str(path.relative_to(root)).lower())
            tables[next((SPLITS[word] for word in words if word in SPLITS), "train")].append(path)
    if tables:
        return _Splits({name: partial(_read_parquet, paths) for name, paths in tables.items()})
    read = read_unlabeled if unlabeled else read_class_folders
    return _Splits({name: partial(read, folder, skip_unreadable) for name, folder in split_folders(root).items()})


def load_examples(
    data: Any,
    splits: list[str],
    image_column: str | None,
    label_column: str | None,
    skip_unreadable: bool,
    unlabeled: bool = False,
    *,
    first_round: bool = True,
) -> Examples:
    """The first of `splits` that `data` has, with every image known to be readable."""
    split = None
    if not isinstance(data, datasets.Dataset):
        found = load_splits(data, skip_unreadable, unlabeled)
        split = next((name for name in splits if name in found), splits[0])
        require_known([split], found, "split")
        data = found[split]
    examples = Examples.unlabeled(data, image_column) if unlabeled else Examples.of(data, image_column, label_column)
    return replace(examples.readable(skip_unreadable), split=split)


def list_images(paths: Iterable[str | Path]) -> list[tuple[str, Source]]:
    """Each image under `paths`, as a name to print and a source for `open_image`."""
    images: list[tuple[str, Source]] = []
    for path in (Path(path).expanduser() for path in paths):
        require(path.exists(), f"no file or folder at {path}")
        images += [(str(file), file) for file in files_under(path)]
    return images


def _read_parquet(paths: list[Path]) -> datasets.Dataset:
    """Into memory: `load_dataset` would leave a copy of every image in its cache."""
    try:
        return datasets.Dataset(pa.concat_tables(pq.ParquetFile(path).read() for path in paths))
    except pa.ArrowException as error:
        raise NHLoraError(f"cannot read the Parquet files in {paths[0].parent} ({first_line(error)})") from error
