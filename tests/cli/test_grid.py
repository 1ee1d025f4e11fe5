import json

import pytest
import yaml

from nhlora_hf import ContinualTrainer
from nhlora_hf.cli.grid import read_grid
from tests.support import tiny
from tests.support.processes import ROOT, stored_tensors


@pytest.fixture
def grid(config, tmp_path):
    keys = yaml.safe_load(config.read_text())
    config.write_text(yaml.safe_dump(keys | {"method_args": {}, "layers_to_transform": [1, 2], "num_train_epochs": 1}))
    path = tmp_path / "grid.yaml"
    path.write_text("- configs: [tiny.yaml]\n  vary: {method: [simplecil, lora], seed: [1, 2]}\n")
    return path


def statuses(root):
    return [json.loads(path.read_text())["status"] for path in sorted(root.glob("*/results.json"))]


def test_a_stopped_grid_runs_only_what_is_left(grid, cli, tmp_path, monkeypatch):
    learnt, learn, root = [], ContinualTrainer._learn, tmp_path / "all"

    def counted(trainer, task):
        learnt.append(task)
        if len(learnt) == 8:
            raise KeyboardInterrupt
        return learn(trainer, task)

    monkeypatch.setattr(ContinualTrainer, "_learn", counted)
    assert cli("grid", grid, "--output_dir", root).status == 130
    listed = cli("grid", grid, "--output_dir", root, "--list").out
    assert [listed.count(status) for status in ("finished", "running", "not started")] == [2, 1, 1]
    outcome = cli("grid", grid, "--output_dir", root, "--logging_steps", 3)
    assert outcome.status == 0 and "2 already finished, 2 finished" in outcome.out
    assert len(learnt) == 4 * 3 + 1 and statuses(root) == ["finished"] * 4

    assert cli("grid", grid, "--output_dir", tmp_path / "one", "--index", 2).status == 0
    (alone,) = (tmp_path / "one").iterdir()
    assert alone.name.startswith("tiny-lora-seed=1-")
    assert not tiny.differing(stored_tensors(alone), stored_tensors(root / alone.name))


def test_a_changed_setting_is_a_new_cell(grid):
    names = set(read_grid(grid, [], {}))
    assert len(names) == 4 and not names & set(read_grid(grid, ["--learning_rate", "0.1"], {}))


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("effort", ["head", "auto", "full"]),
        ("eval_every_tasks", [1, 2]),
        ("tf32", [True, False]),
        ("dataset", ["/data/old/photos", "/data/new/photos"]),
        ("base_model", ["/models/a/best", "/models/b/best"]),
    ],
)
def test_cells_that_differ_in_one_setting_are_distinct_however_it_is_given(grid, key, values):
    varied = [{"configs": ["tiny.yaml"], "vary": {key: values}}]
    apart = [{"configs": ["tiny.yaml"], "set": {key: value}} for value in values]
    for blocks in (varied, apart):
        grid.write_text(yaml.safe_dump(blocks))
        assert len(read_grid(grid, [], {})) == len(values)


def test_a_key_that_changes_no_result_makes_cells_only_if_it_is_varied(grid):
    assert list(read_grid(grid, [], {})) == list(read_grid(grid, ["--dataloader_num_workers", "2"], {}))
    grid.write_text("- {configs: [tiny.yaml], vary: {dataloader_num_workers: [0, 2]}}")
    assert len(read_grid(grid, [], {})) == 2


def test_a_local_copy_may_move_and_two_copies_may_share_a_name(grid):
    grid.write_text("- {configs: [tiny.yaml], vary: {dataset: [user/a, user/b]}}")
    first, second = (read_grid(grid, [], {"user/a": f"/{job}/a/data", "user/b": f"/{job}/b/data"}) for job in "12")
    assert len(first) == 2 and list(first) == list(second)


def test_a_cell_that_fails_does_not_stop_the_others(grid, cli, tmp_path):
    grid.write_text("- configs: [tiny.yaml]\n  set: {method: simplecil}\n  vary: {num_tasks: [99, 2]}\n")
    outcome = cli("grid", grid, "--output_dir", tmp_path / "all")
    assert (
        outcome.status == 1 and "cannot split 12 classes" in outcome.err and statuses(tmp_path / "all") == ["finished"]
    )


def test_overlays_merge_and_data_can_be_local(tmp_path):
    (tmp_path / "a.yaml").write_text("dataset: user/set\nnum_tasks: 2\nmethod_args: {r: 4}\n")
    (tmp_path / "b.yaml").write_text("method_args: {top_k: 1}\n")
    (tmp_path / "grid.yaml").write_text("- {configs: [a.yaml], overlays: [b.yaml], vary: {method_args.r_max: [8]}}")
    ((name, settings),) = read_grid(tmp_path / "grid.yaml", [], {"user/set": "here"}).items()
    assert name.startswith("a-b-nhlora-r_max=8-") and settings.values["dataset"] == "here"
    assert settings.values["method_args"] == {"r": "4", "top_k": "1", "r_max": "8"}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("configs: [tiny.yaml]", [], "must list blocks"),
        ("- {configs: [tiny.yaml], varry: {}}", [], "did you mean 'vary'"),
        ("- {configs: [tiny.yaml], vary: {seed: 1}}", [], "vary must be"),
        ("- {configs: [tiny.yaml], vary: {seed: []}}", [], "give seed at least one value"),
        ("- {configs: [tiny.yaml], vary: {seed: [1], seed: [2]}}", [], "sets seed twice"),
        ("- {configs: [tiny.yaml], vary: {method: [lora, l2q]}}", [], "did you mean 'l2p'"),
        ("- {configs: [tiny.yaml], vary: {method: [lora, l2p], method_args.r: [2]}}", [], "method_args key 'r'"),
        ("- {configs: [tiny.yaml], vary: {seed: [1, x]}}", [], "seed must be int"),
        ("- {configs: [tiny.yaml], vary: {output_dir: [a, b]}}", [], "output_dir cannot vary"),
        ("- {configs: [tiny.yaml, gone.yaml]}", [], "no config file"),
        ("- {configs: [tiny.yaml]}", ["--index", 1], "between 0 and 0"),
        ("- {configs: [tiny.yaml]}", ["--data", "typo", "here"], "unknown data set"),
        (f"- {{configs: [tiny.yaml], vary: {{a: &n {list(range(99))}, b: *n, c: *n, d: *n}}}}", [], "over 10000"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_grid_is_refused_before_anything_runs(grid, cli, tmp_path, text, flags, message):
    grid.write_text(text)
    outcome = cli("grid", grid, "--output_dir", tmp_path / "all", *flags)
    assert outcome.status == 1 and message in outcome.err and not (tmp_path / "all").exists()


def test_section_10_has_every_method_on_every_protocol():
    cells = [settings.values for settings in read_grid(ROOT / "configs/grids/section10.yaml", [], {}).values()]
    assert len({(cell["dataset"], cell.get("method"), cell["base_model"]) for cell in cells if "method" in cell}) == 72
    assert len(cells) == (4 * 9 * 2 + 9) * 3


def test_asking_for_further_scores_makes_new_cells():
    grid = ROOT / "configs/grids/published.yaml"
    plain, *others = (set(read_grid(grid, flags, {})) for flags in ([], ["--probes", "knn"], ["--task_il"]))
    assert not any(plain & other for other in others)
