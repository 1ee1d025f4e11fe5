"""New processes that start in a moment: each is forked from one that has only imported the package."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import load_file

from nhlora_hf.cli.main import main

CONTEXT = multiprocessing.get_context("forkserver")
# The package imports these only when they are used, which would be once in each process.
PRELOADED = ["tests.support.tiny", "nhlora_hf.cli.learn", "nhlora_hf.cli.grid", "sklearn.cluster"]
CONTEXT.set_forkserver_preload(PRELOADED)
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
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


def _launcher():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return [sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", probe.getsockname()[1]]


def launch_two(*words, cwd=ROOT, **environment):
    """`accelerate launch` with two CPU processes on loopback."""
    words = [*_launcher(), "--config_file", ROOT / "configs/accelerate/two_cpus.yaml", *words]
    return succeed(*words, cwd=cwd, GLOO_SOCKET_IFNAME=LOOPBACK, **environment)


def succeed(*words, cwd=ROOT, **environment):
    """Run a program, and return what it printed."""
    done = subprocess.run(
        list(map(str, words)), cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def on_two_hosts(folders, *words):
    """`accelerate launch` as two machines on loopback, each in a folder of its own. Returns what each printed."""
    launcher = [
        *_launcher(),
        "--multi_gpu",
        "--num_machines",
        2,
        "--num_processes",
        2,
        "--main_process_ip",
        "127.0.0.1",
    ]

    def launch(host):
        own = {"HF_HOME": str(folders[host] / "cache"), "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK}
        return succeed(*launcher, "--machine_rank", host, *words, cwd=folders[host], **own)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(launch, range(2)))
