"""The libraries' reports on loading would bury ours."""

import sys


def quieten_libraries() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if datasets := sys.modules.get("datasets"):  # it is slow to import, and predicting on files does without it
        datasets.disable_progress_bars()
