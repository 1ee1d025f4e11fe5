"""`nhlora grid`: many runs from one file, each in a folder of its own."""

import argparse
import hashlib
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from nhlora_hf.cli.output import percent, say, table
from nhlora_hf.cli.settings import NESTED, Settings, read_yaml
from nhlora_hf.cli.train import check, prepare
from nhlora_hf.distributed import on_main_process
from nhlora_hf.errors import NHLoraError, check_types, require, require_known
from nhlora_hf.locations import public_name
from nhlora_hf.trainer.run_folder import RunFolder

MAX_CELLS = 10_000
MAX_NAME = 160
# Keys that cannot change a result, and so may change between two starts of a grid. Every other key makes a new cell.
INCIDENTAL = re.compile(
    r"(logging|log|save|hub|trackio|ddp|prefix)_\w+|(activation|gradient)_checkpointing\w*"
    r"|dataloader_(num_workers|pin_memory|persistent_workers|prefetch_factor|multiprocessing_context)"
    r"|output_dir|resume|push_to_hub|report_to|run_name|project|disable_tqdm|skip_memory_metrics|debug|use_cpu"
    r"|per_device_eval_batch_size|torch_empty_cache_steps"
)
logger = logging.getLogger(__name__)


@dataclass
class Block:
    """Every combination of one config, one overlay, and one value of each key in `vary`."""

    configs: list[str] = field(default_factory=list)
    overlays: list[str] = field(default_factory=list)
    set: dict[str, Any] = field(default_factory=dict)
    vary: dict[str, list[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_types(self)
        require(self.configs, "each block of a grid needs `configs`, a list of YAML files")
        for key, values in self.vary.items():
            require(values and key not in self.set, f"give {key} at least one value, under `set` or `vary` alone")
        for key in ("output_dir", "resume", "hub_token"):
            require(key not in self.vary, f"{key} cannot vary between the cells of a grid; take it out of `vary`")

    def combinations(self) -> Iterator[tuple[list[str], dict[str, Any]]]:
        for config, overlay, *values in itertools.product(self.configs, self.overlays or [""], *self.vary.values()):
            yield [config, overlay] if overlay else [config], dict(zip(self.vary, values, strict=True))


def read_grid(path: Path, flags: list[str], data: dict[str, str]) -> dict[str, Settings]:
    """Each cell's checked settings, by the name of its folder. `data` maps data set ids to folders."""
    stored, overrides = read_yaml(path), Settings.read([], flags).values
    require(isinstance(stored, list) and all(isinstance(item, dict) for item in stored), f"{path} must list blocks")
    for item in stored:
        require_known(item, [item.name for item in fields(Block)], "key of a grid's block")
    plans = ((block, *choice) for block in (Block(**item) for item in stored) for choice in block.combinations())
    planned = list(itertools.islice(plans, MAX_CELLS + 1))
    require(len(planned) <= MAX_CELLS, f"{path} has over {MAX_CELLS} cells; split it")
    cells, used = {}, set()
    for block, files, varied in planned:
        settings = Settings.read([path.parent / file for file in files], [])
        settings = settings.updated(block.set).updated(varied).updated(overrides)
        used.add(dataset := str(settings.values.get("dataset", "")))
        cell = settings.updated({"dataset": data.get(dataset, dataset)})
        check(cell)
        name = _name(files, [key for key in varied if key not in overrides], settings, data.get(dataset))
        cells[name] = cell  # a cell that two blocks describe runs once
    require_known(data, sorted(used), "data set of this grid")
    return cells


def _name(files: list[str], varied: list[str], settings: Settings, local_copy: str | None) -> str:
    """It ends in a hash of the settings, so that no other cell, and no earlier form of this one, has the same name.

    Of a `local_copy` of the data only the folder's name counts, since each job of an array may have it elsewhere.
    """
    values = {key: value for key, value in settings.values.items() if key in varied or not INCIDENTAL.fullmatch(key)}
    hashed = values | ({"local_copy": public_name(local_copy)} if local_copy else {})
    digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()[:8]
    shown = values | {key: public_name(values[key]) for key in ("dataset", "base_model") if key in values}
    shown |= {f"{NESTED}.{key}": value for key, value in values.get(NESTED, {}).items()}
    words = [*(Path(file).stem for file in files), values.get("method", "nhlora")]
    words += [f"{key.rpartition('.')[2]}={shown[key]}" for key in varied if key != "method" and key in shown]
    return re.sub(r"[^\w.=-]+", "_", "-".join(words), flags=re.ASCII)[:MAX_NAME] + f"-{digest}"


def grid(options: argparse.Namespace) -> int:
    root = Path(options.output_dir or f"runs/{options.grid.stem}")
    cells = list(enumerate(read_grid(options.grid, options.flags, dict(options.data)).items()))
    if options.index is not None:
        require(0 <= options.index < len(cells), f"index must be between 0 and {len(cells) - 1}, not {options.index}")
        cells = [cells[options.index]]
    if options.list:
        rows = [[index, name, RunFolder(root / name).status()] for index, (name, _) in cells]
        table(f"Cells in {root}", ["index", "folder", "status"], rows)
        return 0
    outcomes = Counter(_run_cell(root / name, settings) for _, (name, settings) in cells)
    say(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return int("failed" in outcomes)


def _run_cell(folder: Path, settings: Settings) -> str:
    if on_main_process(RunFolder(folder).status) == "finished":
        return "already finished"
    say(f"running {folder}")
    try:
        stream, trainer = prepare(settings.updated({"output_dir": str(folder), "resume": True}))
        results = trainer().train_stream(stream)
    except NHLoraError as error:
        logger.warning("%s: %s", folder.name, error)
        return "failed"
    say(f"final_accuracy: {percent(results['final_accuracy'])}")
    return "finished"
