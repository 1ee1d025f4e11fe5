"""The published figures are those of the committed result files."""

import pytest

from nhlora_hf import NHLoraConfig
from scripts import tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table " in text and tables.filled(text) == text, "run python scripts/tables.py"


def test_a_figure_changed_by_hand_is_put_back():
    right = tables.filled("<!-- table metrics mixed-nhlora -->\n\nMore text\n")
    figure = f"{100 * tables.read('mixed-nhlora')['final_accuracy']:.1f}"
    assert f"| `mixed-nhlora` | {figure} |" in right and right.endswith("|\n\nMore text\n")
    assert tables.filled(right.replace(figure, "100.0")) == right


@pytest.mark.parametrize("protocol", tables.PROTOCOLS)
@pytest.mark.parametrize(("variant", "method"), [("nhlora", "nhlora"), ("paper", "nhlora_paper")])
def test_the_headline_runs_used_todays_defaults(protocol, variant, method):
    recorded = tables.read(f"{protocol}-{variant}")["config"]["method_args"]
    assert recorded | {"layers_to_transform": None} == NHLoraConfig.preset(method).options()
