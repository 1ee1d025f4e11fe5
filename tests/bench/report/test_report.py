import base64
import csv
import json
import re
import xml.etree.ElementTree as ET
from html.parser import HTMLParser

import pytest

from nhlora_hf.bench.report.grouping import differences, group, plotted, standing
from nhlora_hf.bench.report.runs import read_runs
from tests.review.test_browser import CHROMIUM, browser_page
from tests.support import tiny
from tests.support.processes import ROOT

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
    assert len(page.plots) == 4 and "link" not in page.tags
    assert "190\n29585\n3808875" in page.text  # the mean matrix, each line after its task's number


def test_runs_that_differ_in_anything_else_are_not_averaged(write, report, tmp_path):
    write("a")
    write("b", seed=1, learning_rate=0.5)
    write("c", edit=lambda results: results["config"]["method_args"].update(top_k=1), seed=2)
    write("d", edit=lambda results: results["versions"].update(torch="1.0"), seed=3)
    write("e", eval_split="validation", seed=4)
    assert report().status == 0
    names = [row["method"].removeprefix("nhlora, calibrated head") for row in rows(tmp_path)]
    assert names == ["", ", learning_rate=0.5", ", top_k=1", ", versions.torch=1.0", ""]
    assert rows(tmp_path)[-1]["protocol"] == "shapes on tiny-vit, 12 classes, 3 tasks, eval_split=validation"
    assert {(row["runs"], row["final_accuracy_std"]) for row in rows(tmp_path)} == {("1", "")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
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
    assert f"{shown} class" in page.text and "@SUM(1) <b>" in page.text and "b" not in page.tags
    assert (tmp_path / "report/report.html").read_text(encoding="utf-8").count("<script") == 1
    assert any("<script>a</script> $x_1^{$" in text for text in page.plots["Accuracy over tasks"].itertext())
    (row,) = rows(tmp_path)
    assert [row[key][:2] for key in ("protocol", "method", "run_names")] == ["'=", "'=", "'@"]
    markdown, latex = ((tmp_path / f"report/tables.{kind}").read_text(encoding="utf-8") for kind in ("md", "tex"))
    assert not re.search(r"[<\[\\$]", markdown) and {line.count("|") for line in markdown.splitlines()} == {0, 9, 11}
    assert r"\$x\_1\textasciicircum{}\{\$ \textbackslash{}input\textbar{}{[}a](b) \& 100\%" in latex


def test_runs_on_other_images_are_never_compared_or_averaged(write, tmp_path):
    write("a")
    write("b", edit=other_data, seed=1)
    write("c", edit=other_data, method="lora")
    first, second = group(read_runs([tmp_path]))
    assert [[row.runs[0].name for row in own.rows] for own in (first, second)] == [["b", "c"], ["a"]]
    assert first.name != second.name and ", data=" in first.name


def test_runs_whose_records_agree_and_whose_results_do_not_get_a_row_each(write, tmp_path):
    write("a")
    write("b", PERFECT)
    (protocol,) = group(read_runs([tmp_path / "runs"]))
    assert [row.name for row in protocol.rows] == [f"nhlora, calibrated head, run {name}" for name in "ab"]


def test_a_folder_may_hold_other_json_files_but_no_damaged_run(write, report, tmp_path):
    write("a")
    (tmp_path / "runs/notes.json").write_text("[1, 2]")
    (tmp_path / "runs/b.json").write_text((tmp_path / "runs/a/results.json").read_text()[:-50])
    assert "b.json is damaged" in report().err
    (tmp_path / "runs/b.json").unlink()
    assert [run.name for run in read_runs([tmp_path / "runs"])] == ["a"]


@pytest.mark.parametrize(("images", "lead"), [(10, "10.0 points, not significant"), (100, "10.0 points")])
def test_the_leader_uses_no_old_data_and_its_lead_is_weighed_against_the_test_size(write, tmp_path, images, lead):
    # The standard error of 0.8 - 0.7 is 0.11 on 30 images, and 0.035 on 300.
    for method, score, kept in [("lora", 0.7, 0), ("er", 0.9, 50), ("nhlora", 0.8, 0)]:

        def edit(results, kept=kept, method=method):
            results["versions"]["nhlora-hf"] = method
            for task in results["tasks"]:
                task.update(test_images=images, images_kept=kept)

        write(method, [[score] * count for count in (1, 2, 3)], edit, method=method)
    (protocol,) = group(read_runs([tmp_path / "runs"]))
    best = standing(protocol)
    assert [row.method for row in (best.leader, best.runner_up, best.with_old_data)] == ["nhlora", "lora", "er"]
    assert best.lead == lead and differences(protocol) == ["The rows come from different releases: er, lora, nhlora."]


def test_the_recorded_runs_fall_into_their_protocols_under_their_own_names():
    protocols = group(read_runs([ROOT / "results"]))
    found = {run.name: (own, row.name) for own in protocols for row in own.rows for run in row.runs}
    assert set(found) == {path.stem for path in (ROOT / "results").glob("*-*.json")}
    assert len({own.name for name, (own, _) in found.items() if name.startswith("cifar50")}) == 1
    grocery = {name: own.name for name, (own, _) in found.items() if name.startswith("grocery")}
    assert "86 classes, 13 tasks" in grocery.pop("grocery-chained") and len(set(grocery.values())) == 1
    assert found["grocery-nhlora"][1] == "nhlora, calibrated head"
    assert found["grocery-head"][1].startswith("nhlora --effort head,")
    assert found["pcb_84-rehearse"][1].startswith("nhlora --rehearse_per_class 60,")
    assert "cut to 100 images" in found["whole_cifar100-head_fifth"][0].name
    assert standing(found["grocery-nhlora"][0]).with_old_data.runs[0].name == "grocery-retrain"
    assert max(len(plotted(own)) for own in protocols) == 6


@pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")
def test_in_a_browser_the_summary_leads_to_a_table_that_sorts(write, report, tmp_path):
    for method, score in [("b", 0.09), ("a", 0.5), ("c", 1.0)]:
        write(method, [[score] * count for count in (1, 2, 3)], method=method)
    write("elsewhere", dataset="other")
    assert "Summary" in report().out
    with browser_page() as page:
        page.goto((tmp_path / "report/report.html").as_uri())
        table = page.locator("#protocol-1 table").first

        def methods():
            return [name[0] for name in table.locator("td.text").all_inner_texts()]

        assert page.locator("#summary .leader").first.inner_text() == "c, calibrated head" and not table.is_visible()
        page.get_by_role("link", name="shapes").click()
        assert methods() == ["c", "a", "b"] and page.evaluate("document.documentElement.scrollWidth") == 375
        table.get_by_role("button", name="final, %").click()
        assert methods() == ["b", "a", "c"]
        table.get_by_role("button", name="Method").click()
        assert methods() == ["a", "b", "c"]
