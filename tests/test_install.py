"""The package as users install it, run from outside the checkout. Its dependencies are this environment's."""

import json
import shutil
import sys

import pytest

from tests.support import tiny
from tests.support.processes import ROOT, succeed

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-build-isolation", "--no-index", "--no-deps"]
FEW_IMAGES = ["--max_train_per_class", "4", "--max_eval_per_class", "2"]
# One process for all three commands: importing torch takes longer than they do.
PROGRAM = """
import json, sys
from importlib.metadata import entry_points
import nhlora_hf
assert nhlora_hf.__file__.startswith(sys.argv[1]), nhlora_hf.__file__
nhlora = entry_points(group="console_scripts")["nhlora"].load()
assert [nhlora(words) for words in json.loads(sys.argv[2])] == [0, 0, 0]
"""


def wheel(source):
    succeed(*PIP, "wheel", *OFFLINE, "--wheel-dir", source / "dist", source)
    return next(source.glob("dist/nhlora_hf-*.whl"))


def git_url(source):
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        succeed("git", *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_demo_learn_and_predict_run_once_installed(base, tmp_path, requirement):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "nhlora_hf", source / "nhlora_hf")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    succeed(*PIP, "install", *OFFLINE, "--target", site, requirement(source))
    shutil.rmtree(source)
    assert (site / "bin/nhlora").is_file()
    assert {path.name for path in site.glob("nhlora_hf/studio/static/*")} == {
        path.name for path in ROOT.glob("nhlora_hf/studio/static/*")
    }

    tiny.write_folder(tmp_path / "photos", tiny.names("red", 2))
    commands = [
        ["demo", "--base_model", base, "--image_size", "16", "--max_steps", "1", *FEW_IMAGES],
        ["learn", "photos", "--base_model", base, "--output_dir", "adapter"],
        ["predict", "adapter", "photos/red 1/0.png", "--json"],
    ]
    out = succeed(sys.executable, "-c", PROGRAM, site, json.dumps(commands), cwd=tmp_path, PYTHONPATH=str(site))
    assert "plain LoRA" in out and (tmp_path / "nhlora-demo.png").is_file()
    assert json.loads(out.splitlines()[-1])["label"] == "red 1"
