"""`push` of an exported folder."""

import json
import shutil

import numpy as np
import pytest

from nhlora_hf import Classifier, NHLoraError, push
from nhlora_hf.handler import EXPORT_FILES, MANIFEST_NAME, EndpointHandler, read_export
from nhlora_hf.storage.download import locate_adapter
from tests.support import tiny

REPO = "user/signs-onnx"


@pytest.fixture(scope="module")
def original(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "export"
    Classifier.load(run / "task-001").export(folder)
    return folder


@pytest.fixture
def export(original, tmp_path):
    return shutil.copytree(original, tmp_path / "export")


def recount(folder, images=12, tasks=None):
    """Make the manifest that of an adapter whose first class has this many images. Exporting another is slow."""
    manifest = json.loads((folder / MANIFEST_NAME).read_bytes())
    manifest["image_counts"]["classes"][0]["rows"] = [images]
    manifest["image_counts"]["tasks"] = tasks or manifest["image_counts"]["tasks"]
    (folder / MANIFEST_NAME).write_text(json.dumps(manifest))


def test_only_the_exports_own_files_are_uploaded(hub, cli, export, run, base):
    (export / "notes.txt").write_text("private")
    status, out, err = cli("push", export, REPO, "--public", "--license", "mit")
    files = hub.repos[REPO].files("main")
    assert (status, out) == (0, f"published the export to {REPO}\n") and "notes.txt" in err
    assert b"license: mit" in files["README.md"] and set(files) == {*EXPORT_FILES, "README.md"}
    assert all(files[name] == (export / name).read_bytes() for name in EXPORT_FILES)
    assert not any(str(path).encode() in content for path in (run, base, export) for content in files.values())


@pytest.mark.parametrize(("images", "said"), [(4, r"'red 0' \(4\)"), (13, r"'red 0' \(1\)")])
def test_a_public_export_is_checked_as_an_adapter_is(hub, export, images, said):
    push(export, REPO, private=False)
    recount(export, images)
    with pytest.raises(NHLoraError, match=said):
        push(export, REPO, private=False)
    assert len(hub.repos[REPO].commits) == 1 + 1
    push(export, REPO, private=False, force=True)
    assert len(hub.repos[REPO].commits) == 1 + 2


def test_an_export_replaces_neither_an_adapter_nor_a_strangers_export(hub, export, run):
    push(run / "task-001", "user/signs")
    with pytest.raises(NHLoraError, match="holds another model"):
        push(export, "user/signs", force=True)
    push(export, REPO)
    recount(export, tasks={"another": 48})
    with pytest.raises(NHLoraError, match="unrelated adapter"):
        push(export, REPO)


def test_a_pushed_export_is_fetched_whole_without_its_code(hub, export):
    push(export, REPO)
    folder = locate_adapter(REPO, exports=True).folder
    assert read_export(folder) == read_export(export) and not (folder / "handler.py").exists()


def test_a_public_adapter_is_inspected_served_and_exported_without_its_state(hub, cli, run, export, tmp_path):
    push(run / "task-001", "user/signs", private=False)
    assert "red 3" in cli("inspect", "user/signs").out
    classifier = Classifier.load("user/signs")
    classifier.export(tmp_path / "again")
    pixels = tiny.pixels().numpy()
    expected = [scored.logits for scored in EndpointHandler(export).score(pixels)]
    for model in (classifier._scorer(), EndpointHandler(tmp_path / "again")):
        np.testing.assert_allclose([scored.logits for scored in model.score(pixels)], expected, atol=1e-3)
    with pytest.raises(NHLoraError, match="does not record how many images"):
        push(tmp_path / "again", REPO, private=False)


def test_mixed_files_and_learnable_are_refused(hub, export):
    with pytest.raises(NHLoraError, match="cannot learn"):
        push(export, REPO, learnable=True)
    (export / "classes.json").write_text(json.dumps(list("abcd")))
    with pytest.raises(NHLoraError, match="not a whole export"):
        push(export, REPO)
    assert not hub.repos
