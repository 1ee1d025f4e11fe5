"""Every `bash` and `python` block of the guides runs, in order, on a tiny backbone under the real one's name."""

import re
import shlex
import shutil

import pytest
import torch
from transformers import Dinov2Model, ViTImageProcessorPil

from nhlora_hf import Classifier, Method, get_method
from nhlora_hf.cli.train import GROUPS
from nhlora_hf.learning.planners.default import DefaultPlanner
from tests.support import tiny
from tests.support.processes import ROOT, launch_two

GUIDES = {
    "accelerate-loop": ("adapter", 4),
    "architecture": ("centred", 4),
    "baselines": ("runs/gains", 4),
    "combine": ("user/products@task-003", 8),
    "configuration": ("runs/python", 4),
    "corrections": ("python-v4", 6),
    "crashes": ("v1", 4),
    "experiments": ("runs/no-router", 4),
    "file-format": ("v1", 4),
    "good-samples": ("v2", 2),
    "hub": ("user/animals@task-002", 6),
    "own-images": ("python-v2", 6),
    "release": ("v2", 6),
    "review": ("v3", 6),
    "representation": ("runs/cassle", 4),
    "serving": ("v1", 4),
    "several-gpus": ("v1", 4),
    "several-labels": ("v1", 3),
    "trainer": ("v2", 6),
}


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, languages="bash|python"):
    return re.findall(rf"^```({languages})\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture
def desk(tmp_path, monkeypatch):
    base = tmp_path / "facebook/dinov2-small"
    tiny.backbone(Dinov2Model, num_hidden_layers=12, image_size=28, patch_size=14).save_pretrained(base)
    ViTImageProcessorPil(size={"height": 28, "width": 28}).save_pretrained(base)
    old, new = ["cat", "dog", "fox", "owl"], ["hare", "lynx"]
    tiny.write_folder(tmp_path / "photos", old)
    tiny.write_folder(tmp_path / "new-photos", new)
    tiny.write_folder(tmp_path / "other-photos", ["mole", "vole"])
    tiny.write_folder(tmp_path / "checks", new, 2, "test")
    tiny.write_folder(tmp_path / "checks", old, 1, "test")
    tiny.write_folder(tmp_path / "shop-photos", old + new, 8, "shop")
    tiny.write_folder(tmp_path / "new-camera", ["cat'", "dog'"])
    for name, seed in [("trays", 0), ("trays-to-check", 1)]:
        pictures, labels = zip(*tiny.scenes(24, seed), strict=True)
        rows = [
            f"{path.name},{';'.join(own) or '[]'}"
            for path, own in zip(tiny.save_all(tmp_path / name, pictures), labels, strict=True)
        ]
        (tmp_path / name / "labels.csv").write_text("\n".join(["file,labels", *rows]))
    for seed, name in enumerate(["parts/good", "defects/red", "parts-to-check/good", "parts-to-check/red"]):
        tiny.save_all(tmp_path / name, tiny.parts(12, seed, "red" if "red" in name else None))
    tiny.images("cat", 1, "test")[0].save(tmp_path / "photo.jpg")
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (tmp_path / "stream.yaml").write_text(blocks("docs/configuration.md", "yaml")[0][1])
    (tmp_path / "grid.yaml").write_text(blocks("docs/experiments.md", "yaml")[0][1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(DefaultPlanner, "_epochs", lambda *_: 1)  # further epochs run no other code
    return tmp_path


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs_as_written(desk, hub, cli, guide):
    for language, code in blocks(f"docs/{guide}.md"):
        if language == "python":
            exec(code, {"__name__": "guide"})
            continue
        for program, *words in map(shlex.split, code.replace("\\\n", "").splitlines()):
            if program == "accelerate":
                launch_two(*words[1:], cwd=desk)
            else:
                outcome = cli(*words)
                assert outcome.status == 0, (words, outcome.err)
    adapter, classes = GUIDES[guide]
    assert len(Classifier.load(adapter).classes) == classes


def test_the_hand_written_loop_runs_in_two_processes(desk):
    (desk / "loop.py").write_text(blocks("docs/accelerate-loop.md")[0][1])
    launch_two("loop.py", cwd=desk, ACCELERATE_USE_CPU="true")
    assert [task["images"] for task in Classifier.load("adapter").inspect()["tasks"]] == [24, 24]


def test_the_stock_trainer_runs_in_two_processes(desk):
    record = "\ntorch.save(model.state_dict(), f'{trainer.args.process_index}.pt')\ntrainer.accelerator.end_training()"
    (desk / "stock.py").write_text("import torch\n" + blocks("docs/trainer.md")[0][1] + record)
    launch_two("stock.py", cwd=desk, ACCELERATE_USE_CPU="true")
    assert [task["images"] for task in Classifier.load("v2").inspect()["tasks"]] == [48, 24]
    assert not tiny.differing(torch.load("0.pt"), torch.load("1.pt"))


def test_every_option_is_explained():
    text = "".join(
        (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
        for page in ("configuration", "own-images", "baselines", "representation")
    )
    keys = [key for group in GROUPS for key in group.__annotations__]
    keys += [key for name in tiny.METHODS for key in get_method(name).Options.__dataclass_fields__]
    in_reference = Method.Options.__dataclass_fields__  # as are NH-LoRA's: see test_reference.py
    assert [key for key in keys if f"`{key}`" not in text and key not in in_reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_paths_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for path in re.findall(r"`((?:\w+/)+(?:\w+\.(?:py|yaml))?)`", text):
        if path.endswith((".py", ".yaml")) or path.startswith(("configs/", "tests/", "learning/", "bench/")):
            assert (ROOT / "nhlora_hf" / path).exists() or (ROOT / path).exists(), path
