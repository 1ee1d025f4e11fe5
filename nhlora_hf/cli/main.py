"""The `nhlora` command: parse, call, and turn an error that the user can fix into one line."""

import argparse
import io
import logging
import re
import sys
from pkgutil import resolve_name

from nhlora_hf.cli.parser import KEY_HELP, add_rename, make_parser
from nhlora_hf.defaults import FINDINGS_LOGGER
from nhlora_hf.distributed import leave_processes
from nhlora_hf.errors import NHLoraError, TrainingInterruptedError, shorten
from nhlora_hf.text import printable

MAX_LINE = 4000  # characters of an error or a warning
FINDINGS = logging.getLogger(FINDINGS_LOGGER)
READERS = logging.getLogger("nhlora_hf.data.readers")


def _parse(words: list[str]) -> argparse.Namespace:
    """The command's own options, and as `flags` the words that set config keys."""
    command, rest, leading = words[:1], words[1:], []
    if command == ["learn"]:  # --rename takes two values, so it goes last, where neither is taken for the data
        renames = argparse.ArgumentParser(prog="nhlora learn", add_help=False, allow_abbrev=False)
        add_rename(renames)
        found, rest = renames.parse_known_args(rest)
        rest += [word for pair in found.rename for word in ("--rename", *pair)]
    # argparse does not know the keys, so it would take the value of one that comes first for the data.
    if command in (["learn"], ["train"]) and len(rest) > 1 and rest[0].startswith("--"):
        if "--help" in rest or "-h" in rest or _lacks_data(rest, KEY_HELP[command[0]]):
            make_parser().parse_args([*command, *({"--help", "-h"} & set(rest))])  # it exits, before any slow import
        from nhlora_hf.cli import learn, settings, train

        leading = settings.leading_flags(rest, (learn.LearnKeys, *train.GROUPS))
    options, flags = make_parser().parse_known_args(command + rest[len(leading) :])
    if flags and options.command not in KEY_HELP:
        options.parser.error(f"unrecognized arguments: {shorten(' '.join(flags))}")
    options.flags = leading + flags
    return options


def _lacks_data(words: list[str], key_help: str) -> bool:
    """Whether every word is a flag, or the value of a key that the help shows with one."""
    valued = re.findall(r"^  (--\w+) \S", key_help, re.M)
    return all(word.startswith("--") or before in valued for before, word in zip(["", *words], words, strict=False))


class _PlainLines(logging.Handler):
    """What was found goes to stdout, and warnings to stderr."""

    last_warning = ""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            if record.name.startswith((FINDINGS.name, READERS.name)):
                from nhlora_hf.cli.output import say

                say(message)
        elif message != self.last_warning:  # each batch of images may give the same one
            self.last_warning = message
            _complain(message)


def _complain(message: object) -> None:
    print(f"nhlora: {shorten(printable(message), MAX_LINE)}", file=sys.stderr)


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status.

    Args:
        argv: The words after `nhlora`. By default the process's.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # redirected on Windows, it takes few of the world's names
            stream.reconfigure(errors="backslashreplace")
    options = _parse(sys.argv[1:] if argv is None else argv)
    run = resolve_name(options.run)
    if options.command not in ("predict", "serve", "studio"):  # which may never import them
        quieten_libraries()
    logger, handler = logging.getLogger("nhlora_hf"), _PlainLines()
    logger.addHandler(handler)
    levels = {own: own.level for own in (FINDINGS, READERS)}
    # The output of `predict`, and any JSON, is for programs to read.
    if options.command != "predict" and not getattr(options, "json", False):
        for own in levels:
            own.setLevel(logging.INFO)
    try:
        return run(options) or 0  # only a command that has a status of its own returns one
    except (NHLoraError, OSError, TrainingInterruptedError) as error:
        _complain(error)
        return 143 if isinstance(error, TrainingInterruptedError) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        for own, level in levels.items():
            own.setLevel(level)
        leave_processes()


def quieten_libraries() -> None:
    """Their reports on loading would bury ours."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if datasets := sys.modules.get("datasets"):  # it is slow to import, and predicting on files does without it
        datasets.disable_progress_bars()
