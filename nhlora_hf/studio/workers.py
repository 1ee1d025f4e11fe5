"""The processes in which models run. The page then stays quick while one learns, and cancelling is a kill."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from nhlora_hf.errors import NHLoraError, first_line

JOBS = "nhlora_hf.studio.jobs"
# Where it can, one process imports torch, and every worker is forked from that in a moment.
START_METHOD = "spawn" if os.name == "nt" else "forkserver"
logger = logging.getLogger(__name__)


class StoppedError(NHLoraError):
    """The worker ended before it answered."""


class Worker:
    """Runs the functions of `jobs.py`, one at a time. It starts when it is first needed, and again after a stop."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness, self._lock = niceness, threading.Lock()
        self._process: Any = None
        self._pipe: Any = None

    def call(self, job: str, *args: Any, progress: Callable[..., object] = lambda *_: None) -> Any:
        with self._lock:
            try:
                if not (self._process and self._process.is_alive()):
                    self._start()
                progress("starting", 0, 0)
                self._pipe.send((job, args))
                while (message := self._pipe.recv())[0] == "progress":
                    progress(*message[1])
            except BaseException as error:
                self.stop()  # it may still be at work, and would answer the next call
                if isinstance(error, EOFError | OSError):
                    raise StoppedError(
                        "The work stopped before it was done. The computer may be out of memory"
                    ) from error
                raise
        if message[0] == "error":
            raise NHLoraError(message[1])
        return message[1]

    def _start(self) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        context.set_forkserver_preload([JOBS])
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, self._niceness), daemon=True)
        process.start()
        self._process = process
        theirs.close()

    def stop(self) -> None:
        if process := self._process:
            process.kill()
            process.join()


def _work(pipe: Any, niceness: int) -> None:
    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the studio itself answers Ctrl+C
    if hasattr(os, "nice"):
        os.nice(niceness)
    jobs = import_module(JOBS)
    jobs.quieten()
    while True:
        try:
            job, args = pipe.recv()
        except EOFError:  # the studio has ended
            return
        try:
            pipe.send(("done", getattr(jobs, job)(lambda *news: pipe.send(("progress", news)), *args)))
        except Exception as error:
            if not isinstance(error, NHLoraError | OSError):
                logger.exception("%s failed", job)
            pipe.send(("error", first_line(error)))
