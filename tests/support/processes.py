"""New processes that start in a moment: each is forked from one that has only imported the package."""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

from nhlora_hf.cli.main import main

CONTEXT = multiprocessing.get_context("forkserver")
# The package imports these only when they are used, which would be once in each process.
PRELOADED = ["tests.support.tiny", "nhlora_hf.cli.learn", "nhlora_hf.cli.grid", "sklearn.cluster"]
CONTEXT.set_forkserver_preload(PRELOADED)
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


def learnt_tensors(folder):
    """All but the index, which holds integers that depend on each file's own pixels."""
    return {key: tensor for key, tensor in stored_tensors(folder).items() if ":index." not in key}


def stored_tensors(folder):
    return {
        f"{path.relative_to(folder)}:{key}": tensor
        for path in folder.rglob("*.safetensors")
        for key, tensor in load_file(path).items()
    }


def launch_two(*words, cwd=ROOT, **environment):
    """`accelerate launch` with two CPU processes on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port]
    words = [*launcher, "--config_file", ROOT / "configs/accelerate/two_cpus.yaml", *words]
    return succeed(*words, cwd=cwd, GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0", **environment)


def succeed(*words, cwd=ROOT, **environment):
    """Run a program, and return what it printed."""
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
