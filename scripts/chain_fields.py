"""Learn the streams of several configs one after another, as one run under the first one's settings.

    python scripts/chain_fields.py configs/field/{grocery,pcb_defects,plankton}.yaml --data DATA --output_dir RUN

DATA holds a folder for each config's `dataset`. Other flags are config keys.
"""

import argparse
from pathlib import Path

from nhlora_hf.cli.output import show_run
from nhlora_hf.cli.settings import Settings
from nhlora_hf.cli.train import prepare, read_stream


def field_settings(config: Path, data: Path, flags: list[str], defaults: dict[str, str]) -> Settings:
    settings = Settings.read([config], flags, defaults)
    return settings.updated({"dataset": str(data / settings.values["dataset"])})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    options, flags = parser.parse_known_args()
    first, *others = (field_settings(c, options.data, flags, {"output_dir": "runs/chained"}) for c in options.configs)
    stream, trainer = prepare(first)
    show_run(trainer().train_stream([*stream, *(task for settings in others for task in read_stream(settings))]))


if __name__ == "__main__":
    main()
