"""A studio in a process of its own, on a tiny backbone, and a browser that shows it."""

import contextlib
import json
import os
import signal
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from tests.support import processes

PATIENCE = 90  # seconds


def _run(root, base, printed, is_held):
    from nhlora_hf.studio import jobs, workers

    os.setpgid(0, 0)
    sys.stdout = printed.open("w")
    # This process has imported torch already, so a plain fork saves each test ten seconds.
    workers.START_METHOD = "fork"
    learn = jobs.learn

    def held(progress, *args):
        """A round on a tiny model is over too soon to be interrupted, so a test can make it wait at its end."""
        outcome = learn(progress, *args)
        while is_held.exists():
            progress("fitting", 1, 2)
            time.sleep(0.05)
        return outcome

    jobs.learn = held
    processes.nhlora("studio", root, "--port", 0, "--base_model", base, "--no_browser")


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found


class Studio:
    def __init__(self, folder, base):
        self.root, self.base, self.printed, self.hold = folder / "project", base, folder / "printed", folder / "hold"
        self.start()

    def start(self):
        self.printed.write_text("")
        self.process = processes.CONTEXT.Process(target=_run, args=(self.root, self.base, self.printed, self.hold))
        self.process.start()
        self.address = eventually(self.printed.read_text).split()[4]
        self.url, self.token = self.address.split("/?token=")

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()

    def send(self, path, body=None, headers=None, **query):
        """The status and the content."""
        own = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
        if isinstance(body, dict):
            body, own = json.dumps(body).encode(), own | {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}{path}?{urllib.parse.urlencode(query)}", body, own)
        try:
            with urllib.request.urlopen(request) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def api(self, path, body=None, **query):
        status, content = self.send(f"/api/{path}", body, **query)
        assert status == 200, content
        return json.loads(content)

    def finish(self):
        """The outcome of the job that runs."""
        job = eventually(lambda: (own := self.api("state")["job"])["status"] != "running" and own)
        assert job["status"] == "done", job
        return job["outcome"]

    def learn(self):
        self.api("learn", {"afresh": False})
        return self.root / "versions" / self.finish()["version"]

    def ids(self, place, count, **query):
        """Those of a screen's photos, once it has `count`."""

        def found():
            ids = [own for section in self.api("photos", place=place, **query)["sections"] for own in section["ids"]]
            return len(ids) == count and ids

        return eventually(found)

    def files(self, folder):
        return sorted(path.relative_to(self.root / folder).as_posix() for path in Path(self.root, folder).rglob("*.*"))


@pytest.fixture
def studio(base, tmp_path):
    own = Studio(tmp_path, base)
    yield own
    own.kill()
