"""Imports run one way, and the public surface is what we chose."""

import ast

import nhlora_hf
from tests.support.processes import ROOT

# Each may import only from those before it.
LAYERS = (
    "errors text fields locations distributed devices tuner data plasticity evaluation hub training methods "
    "baselines representation report classifier cli __init__ __main__"
)


def test_imports_run_downwards():
    order, package = LAYERS.split(), ROOT / "nhlora_hf"
    imports = {
        (path.relative_to(package).parts[0].removesuffix(".py"), node.module.split(".")[1])
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nhlora_hf.")
    }
    assert ("training", "tuner") in imports
    assert [pair for pair in imports if order.index(pair[0]) < order.index(pair[1])] == []


def test_every_public_name_is_in_the_docs():
    text = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert [name for name in nhlora_hf.__all__ if name not in text] == []
