"""New processes that start in a moment: each is forked from one that has only imported the package."""

import multiprocessing
import sys
from pathlib import Path

from safetensors.torch import load_file

from nhlora_hf.cli.main import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.tiny", "nhlora_hf.cli.main"])
ROOT = Path(__file__).parents[2]


def in_new_process(function, *args):
    """Returns the exit status, negative for a signal."""
    process = CONTEXT.Process(target=function, args=args)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


def command(*words):
    sys.exit(nhlora(*words))


def nhlora(*words):
    return main([str(word) for word in words])


def stored_tensors(folder):
    return {
        f"{path.relative_to(folder)}:{key}": tensor
        for path in folder.rglob("*.safetensors")
        for key, tensor in load_file(path).items()
    }
