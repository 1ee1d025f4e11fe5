"""The published figures are those of the committed result files."""

import dataclasses

import comparisons
import pytest
import tables

from nhlora_hf import ContinualArguments, NHLoraConfig, get_method
from nhlora_hf.cli.grid import read_grid
from nhlora_hf.cli.settings import ModelKeys, Settings
from nhlora_hf.tuner.config import PRESETS


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_are_up_to_date(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table " in text and tables.filled(text) == text, "run python scripts/tables.py"


def test_a_figure_changed_by_hand_is_put_back():
    right = tables.filled("<!-- table defaults mixed -->\n\nMore text\n")
    figure = f"{100 * tables.read('mixed-nhlora')['final_accuracy']:.1f}"
    assert f"| `mixed` | {figure} |" in right and right.endswith("|\n\nMore text\n")
    assert tables.filled(right.replace(figure, "100.0")) == right


def default_rate(method):
    return (
        ContinualArguments.learning_rate if method in PRESETS else get_method(method).training_defaults["learning_rate"]
    )


RECORDED = [path.stem for path in sorted(comparisons.RESULTS.glob("*-*.json"))]
ABLATIONS = [path.stem for path in tables.ROOT.glob("configs/ablations/*.yaml")]
METHODS = (*comparisons.METHODS, *comparisons.TWO_VIEWS)
PLAIN = {"shrinkage": 0.3}  # the one plain option that those runs record


@pytest.mark.parametrize(
    "run",
    [run for run in RECORDED if run.split("-")[0] != "year" and run.split("-")[1] in (*METHODS, *ABLATIONS)],
)
def test_the_published_runs_used_the_defaults_or_are_marked(run):
    config, name = tables.read(run)["config"], run.split("-")[1]
    recorded, method = config["method_args"] | {"layers_to_transform": None}, config["method"]
    if name in ABLATIONS:
        given = Settings.read([tables.ROOT / f"configs/ablations/{name}.yaml"], []).given(ModelKeys)
        expected = ModelKeys(**given).config().options()
    elif name in PRESETS:
        expected = NHLoraConfig.preset(name).options()
    else:
        expected = dataclasses.asdict(get_method(name).Options(head="both")) | {"tasks": config["num_tasks"] or 6}
    if run.split("-")[0] not in comparisons.FIELDS:
        expected |= {"prefix_grid": 2, "train_tasks": "all"}  # as docs/results.md says
    if run.startswith("plain-"):
        assert recorded.items() <= (expected | PLAIN).items()
    else:
        assert recorded == {key: expected[key] for key in recorded} and {"shrinkage", "prefix_gain"} <= set(recorded)
    assert config["eval_split"] is None and (method == "simplecil" or config["learning_rate"] == default_rate(method))


def test_the_table_of_ablations_has_every_config_that_the_plain_options_leave_on():
    shown = [row[0].strip("`") for row in comparisons.ablations("plain")[2:]]
    assert sorted([*shown, "no_domain_merge"]) == sorted(ABLATIONS)


def test_every_grid_is_valid():
    for grid in tables.ROOT.glob("configs/grids/*.yaml"):
        assert read_grid(grid, [], {})
