import base64
import csv
import json
import re
import xml.etree.ElementTree as ET
from html.parser import HTMLParser

import pytest

from tests.support import tiny

# By hand: final .61667, average .73889, forgetting .15, transfer -.075.
WORKED = [[0.8], [0.9, 0.7], [0.6, 0.75, 0.5]]
PERFECT = [[1.0], [1.0, 1.0], [1.0, 1.0, 1.0]]
HOSTILE = "=1+1 <script>a</script> $x_1^{$ \\input|[a](b) & 100% 한글\n\x1b"


@pytest.fixture
def write(run, tmp_path):
    """A real run's record, with another matrix and other settings."""

    def record(name, matrix=WORKED, edit=None, **config):
        results = json.loads((run / "results.json").read_text())
        results["accuracy_matrix"] = matrix
        results["config"] |= {"dataset": "shapes", "class_order_seed": 1993} | config
        if edit:
            edit(results)
        (tmp_path / "runs" / name).mkdir(parents=True)
        (tmp_path / "runs" / name / "results.json").write_text(json.dumps(results))

    return record


@pytest.fixture
def report(cli, tmp_path):
    return lambda: cli("report", tmp_path / "runs", "--output_dir", tmp_path / "report")


def rows(tmp_path):
    with (tmp_path / "report/tables.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


class Page(HTMLParser):
    def __init__(self, tmp_path):
        super().__init__()
        self.tags, self.text, self.plots = set(), "", {}
        self.feed((tmp_path / "report/report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            source = dict(attributes)["src"].removeprefix("data:image/svg+xml;base64,")
            self.plots[dict(attributes)["alt"]] = ET.fromstring(base64.b64decode(source, validate=True))

    def handle_data(self, data):
        self.text += data


def other_data(results):
    results["tasks"][0]["data_fingerprint"] = "other"


def test_seeds_and_orders_are_averaged_in_every_format(write, report, tmp_path):
    write("a")
    write("b", PERFECT, other_data, seed=1, class_order_seed=7)
    assert report().status == 0
    (row,) = rows(tmp_path)
    worked = {"final_accuracy": 0.61667, "average_incremental_accuracy": 0.73889, "last_task_accuracy": 0.5}
    for key, value in worked.items():
        assert float(row[key]) == pytest.approx((value + 1) / 2, abs=1e-5)
        assert float(row[f"{key}_std"]) == pytest.approx((1 - value) / 2**0.5, abs=1e-5)
    assert (float(row["forgetting"]), float(row["backward_transfer"])) == pytest.approx((0.075, -0.0375))
    assert (row["runs"], row["run_names"], row["slots_opened"]) == ("2", "a; b", "4.0")
    page = Page(tmp_path)
    assert "80.8 ± 27.1" in page.text and "| 2 | 80.8 ± 27.1 |" in (tmp_path / "report/tables.md").read_text()
    assert r"& 2 & 80.8 $\pm$ 27.1 &" in (tmp_path / "report/tables.tex").read_text()
    assert len(page.plots) == 5 and not page.tags & {"link", "script"}
    assert {"90", "95", "85", "80", "88", "75"} <= set(page.plots["Accuracy matrix"].itertext())


def test_runs_that_differ_in_anything_else_are_not_averaged(write, report, tmp_path):
    write("a")
    write("b", seed=1, learning_rate=0.5)
    write("c", edit=lambda results: results["config"]["method_args"].update(top_k=1), seed=2)
    write("d", edit=lambda results: results["versions"].update(torch="1.0"), seed=3)
    write("e", eval_split="validation", seed=4)
    assert report().status == 0
    names = [row["method"].removeprefix("nhlora, calibrated head") for row in rows(tmp_path)]
    assert names == ["", ", learning_rate=0.5", ", top_k=1", ", versions.torch=1.0", ""]
    assert rows(tmp_path)[-1]["protocol"] == "shapes on tiny-vit, eval_split=validation"
    assert {(row["runs"], row["final_accuracy_std"]) for row in rows(tmp_path)} == {("1", "")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1, "edit": other_data}, "cannot average a and b: their data differ"),
        ({}, "the same settings, seed and order"),
        ({"matrix": [[0.5]]}, "is damaged"),
        ({"edit": lambda results: results["tasks"][1].pop("efficiency")}, "is damaged"),
        ({"edit": lambda results: results.update(version=99)}, "newer release"),
    ],
)
def test_what_cannot_be_reported_is_refused(write, report, tmp_path, change, message):
    write("a")
    write("b", **change)
    outcome = report()
    assert outcome.status == 1 and message in outcome.err and not (tmp_path / "report").exists()


def test_an_unfinished_run_is_named_and_a_figure_that_one_run_lacks_is_empty(write, report, tmp_path):
    write("a")
    write("b", [[None], [None, None], WORKED[2]], seed=1)
    write("c", PERFECT, lambda results: results.update(status="running"), seed=2)
    assert "left out c" in report().err
    (row,) = rows(tmp_path)
    assert (row["runs"], row["forgetting"], row["final_accuracy"][:5]) == ("2", "", "0.616")


def test_both_heads_get_a_row_and_runs_without_tests_get_no_figure(report, tmp_path):
    results = tiny.trainer(tiny.method("simplecil", head="both"), tmp_path / "runs/a").train_stream(tiny.stream())
    tiny.trainer(tiny.method("simplecil"), tmp_path / "runs/b").train_task(tiny.task(tiny.names("red"), tested=0))
    assert report().status == 0
    own, calibrated, untested = rows(tmp_path)
    assert (own["method"], calibrated["method"]) == ("simplecil, own head", "simplecil, calibrated head")
    assert float(own["final_accuracy"]) == results["final_accuracy"] and float(own["parameters_stored"]) == 12 * 32
    assert float(calibrated["final_accuracy"]) == results["calibrated_head"]["final_accuracy"]
    assert calibrated["inference_time_ratio"] == untested["final_accuracy"] == ""


def test_names_stay_text(write, report, tmp_path):
    def rename(results):
        results["tasks"][0]["classes"][0] = HOSTILE + " class"

    write("@SUM(1) <b>", edit=rename, method=HOSTILE, dataset=HOSTILE)
    outcome, page, shown = report(), Page(tmp_path), HOSTILE.replace("\n\x1b", r"\n\x1b")
    assert outcome.status == 0 and "\x1b" not in outcome.out
    assert f"{shown} class" in page.text and "@SUM(1) <b>" in page.text and not page.tags & {"script", "b"}
    assert any("<script>a</script> $x_1^{$" in text for text in page.plots["Accuracy over tasks"].itertext())
    (row,) = rows(tmp_path)
    assert [row[key][:2] for key in ("protocol", "method", "run_names")] == ["'=", "'=", "'@"]
    markdown, latex = ((tmp_path / f"report/tables.{kind}").read_text(encoding="utf-8") for kind in ("md", "tex"))
    assert not re.search(r"[<\[\\$]", markdown) and {line.count("|") for line in markdown.splitlines()} == {0, 9, 11}
    assert r"\$x\_1\textasciicircum{}\{\$ \textbackslash{}input\textbar{}{[}a](b) \& 100\%" in latex
