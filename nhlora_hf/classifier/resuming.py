"""What an earlier attempt at a round has left: its delivered adapter, or the record of the run that it began."""

import json
from pathlib import Path
from typing import Any

from nhlora_hf.data.examples import Examples
from nhlora_hf.defaults import CONFIG_NAME
from nhlora_hf.distributed import as_on_main_host, on_main_process
from nhlora_hf.results import RESULTS_NAME
from nhlora_hf.storage.adapter_format import read_snapshot
from nhlora_hf.trainer.arguments import ContinualArguments
from nhlora_hf.tuner.adapter import Snapshot


def finished_round(output_dir: Path) -> Snapshot | None:
    """The adapter that an earlier attempt delivered, if any did.

    Args:
        output_dir: Where the adapter is to go.
    """
    if not on_main_process((output_dir / CONFIG_NAME).is_file):
        return None
    return read_snapshot(as_on_main_host(output_dir))


def begun_with(args: ContinualArguments) -> dict[str, Any] | None:
    """The settings of the run that `args` resume, if they resume one. It must go on under those.

    Args:
        args: Their `output_dir` need not exist.
    """
    try:
        config = _recorded_settings(args.output_dir) if args.resume else {}
        return config if isinstance(config["preprocessing"], dict) else None
    except (OSError, ValueError, KeyError, TypeError):  # the trainer names a damaged record
        return None


def _recorded_settings(run: str) -> dict[str, Any]:
    return json.loads(on_main_process(Path(run, RESULTS_NAME).read_bytes))["config"]


def in_order_begun(examples: Examples, run: str) -> Examples:
    """A round that began on a data set's rows in their own order must go on in that order.

    Args:
        examples: The round's images.
        run: The round's hidden folder, which need not exist.
    """
    try:
        begun = _recorded_settings(run)["data_fingerprint"]
    except (OSError, ValueError, KeyError, TypeError):  # the trainer names a damaged record
        return examples
    by_row = examples.in_row_order()
    return by_row if by_row.fingerprint == begun else examples
