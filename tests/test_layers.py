"""The package's shape: imports run one way."""

import ast
import graphlib
import sys

import nhlora_hf
from tests.support.processes import ROOT, succeed

PACKAGE = ROOT / "nhlora_hf"
# Each may import only from those before it.
LAYERS = (
    "handler defaults results errors text fields registry locations distributed memory devices copies data "
    "backbones heads tuner storage learning evaluation trainer review serving classifier pipeline studio bench "
    "cli registration __init__ __main__"
)


def test_imports_run_downwards():
    order = LAYERS.split()
    imports = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), node.module.split(".")[1])
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nhlora_hf.")
    }
    assert ("trainer", "learning") in imports
    assert [pair for pair in imports if order.index(pair[0]) < order.index(pair[1])] == [
        ("classifier", "bench")
    ]  # to load a stored baseline


def test_the_tuner_imports_only_heads_and_backbones():
    program = "import sys; from nhlora_hf import NHLoraConfig; print(*sys.modules)"
    loaded = {
        name.split(".")[1] for name in succeed(sys.executable, "-c", program).split() if name.startswith("nhlora_hf.")
    }
    assert {name for name in loaded if (PACKAGE / name).is_dir()} == {"tuner", "heads", "backbones"}


def test_no_modules_import_each_other():
    graph = {}
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        nodes = [node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.ImportFrom)]
        graph[name] = {node.module for node in nodes} - {name}  # a package may import its own modules
    assert "nhlora_hf.tuner.layer" in graph["nhlora_hf.tuner.router"]
    graphlib.TopologicalSorter(graph).prepare()


def test_every_public_name_is_in_the_docs():
    text = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert [name for name in nhlora_hf.__all__ if name not in text] == []
