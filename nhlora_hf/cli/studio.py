"""`nhlora studio`."""

import argparse
import secrets
import sys
import threading
import webbrowser
from pathlib import Path

from filelock import FileLock, Timeout

from nhlora_hf.errors import as_user_error
from nhlora_hf.serving.web import address_of, listening, run
from nhlora_hf.studio.app import studio_app
from nhlora_hf.studio.project import Project
from nhlora_hf.studio.session import Studio


def studio(options: argparse.Namespace) -> None:
    token = secrets.token_urlsafe(24)
    with listening("127.0.0.1", options.port, local_only=True) as listener:
        project = Project(options.folder)
        lock = FileLock(project.root / ".studio/lock", blocking=False)
        with as_user_error(f"another studio has {options.folder} open", Timeout, advice="use that one, or stop it"):
            lock.acquire()
        own = Studio(project, {"base_model": options.base_model, "image_size": options.image_size})
        threading.Thread(target=own.work_in_background, daemon=True).start()
        threading.Thread(target=own.warm_up, daemon=True).start()
        address = f"{address_of(listener)}/?token={token}"
        print(f"The studio is at {address}\nPress Ctrl+C to stop it.", flush=True)
        if sys.stdout.isatty() and not options.no_browser:
            _open_browser(own.work / "open.html", address)
        try:
            run(studio_app(own, token), listener)
        finally:
            own.close()


def _open_browser(page: Path, address: str) -> None:
    """By way of a private file, as other users could read the token among a process's arguments."""
    page.touch(0o600)
    page.write_text(f'<meta http-equiv="refresh" content="0;url={address}">')
    webbrowser.open(page.as_uri())
